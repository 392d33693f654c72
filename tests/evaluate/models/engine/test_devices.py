"""torch is patched to report each kind of machine."""

import json
import os

import pytest
import torch

from evaluate.errors import UserError
from evaluate.models import LocalModel
from evaluate.models.engine import identity
from evaluate.models.engine.identity import pick_device


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(gpus=0, driver=True, cuda="13.0", capability=(8, 6), built=("sm_75", "sm_80", "sm_90")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= (8, 0))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        listed = "GPU 0: NVIDIA A10 (UUID: GPU-1)" if driver else "No devices were found"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    identity._warn_of_unused_gpu.cache_clear()
    return set_up


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cuda": None}, "built without CUDA"),
        ({}, "no GPU with a driver for its CUDA 13.0"),
        ({"gpus": 1, "capability": (12, 0)}, "no kernels for a GPU of compute capability 12.0"),
        ({"gpus": 1, "capability": (6, 1), "built": ["sm_75", "compute_120"]}, "compute capability 6.1"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_named_once_and_refused_when_asked_for(machine, caplog, options, cause):
    machine(**options)
    assert [pick_device("auto"), pick_device("auto")] == ["cpu", "cpu"]
    (warning,) = caplog.messages
    assert "runs on the CPU" in warning
    assert cause in warning
    with pytest.raises(UserError, match=cause):
        pick_device("cuda")


def test_the_cpu_is_no_news_without_a_gpu_or_when_chosen(machine, monkeypatch, caplog):
    machine(driver=False)
    assert pick_device("auto") == "cpu"
    machine()
    assert pick_device("cpu") == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device("auto") == "cpu"
    assert not caplog.messages


@pytest.mark.parametrize("options", [{}, {"capability": (12, 0), "built": ["sm_90a", "compute_90"]}, {"cuda": None}])
def test_a_usable_gpu_is_used(machine, options):
    machine(gpus=2, **options)
    assert [pick_device(one) for one in ("auto", "cuda", "cuda:1")] == ["cuda", "cuda", "cuda:1"]


def test_a_gpu_number_past_the_count_is_refused(machine):
    machine(gpus=1)
    with pytest.raises(UserError, match="device=cuda:1: torch finds only cuda:0"):
        pick_device("cuda:1")


@pytest.mark.parametrize(
    ("family", "precision"), [("llava", "float16"), ("qwen2_5_vl", "float32"), ("gemma3", "float32")]
)
def test_a_gpu_without_bfloat16_takes_float16_unless_the_model_overflows_it(machine, tmp_path, family, precision):
    machine(gpus=1, capability=(7, 5))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    identity = LocalModel(name=str(tmp_path)).info().identity
    assert (identity["device"], identity["precision"]) == ("cuda", precision)
