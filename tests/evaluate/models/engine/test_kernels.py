"""The private torch calls: what happens when one is missing or wrong, and what the identity says."""

import pytest
import torch

from evaluate.models import LocalModel, Request
from evaluate.models.engine import fused, int8
from tests.evaluate.models.engine.test_engine import MIXED

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="this processor has no AVX2")
FBGEMM = (torch.ops.quantized, "linear_with_input_q_dq_qweight_dq_output_fp32")
ONEDNN = (torch.ops.onednn, "qlinear_pointwise")
FLOAT = (torch.ops.mkldnn, "_linear_pointwise")
INT_MM = (torch, "_int_mm")
SCORED = Request(MIXED[1].turns, continuations=("one reply",))


def forget_trials():
    for cached in (int8.int8_kernel, int8._works, int8._rotation, int8.has_products):
        cached.cache_clear()


@pytest.fixture
def model_with(tiny_model, monkeypatch):
    def model(*instructions, **options):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(["avx2", *instructions], True))
        monkeypatch.setattr(fused, "can_build", lambda: False)
        forget_trials()
        return LocalModel(name=str(tiny_model), device="cpu", **options)

    yield model
    forget_trials()


def spoil(monkeypatch, call, how):
    right = getattr(*call)
    monkeypatch.setattr(*call, None if how == "missing" else lambda *arguments: right(*arguments) * 2)


def test_the_identity_on_avx2_is_the_released_one(model_with, tiny_model, caplog):
    identity = model_with().info().identity
    released = {"kind": "hf", "name": str(tiny_model), "revision": identity["revision"], "device": "cpu"}
    released |= {"image_splitting": False, "engine": 1}
    assert identity == released | {"precision": "int8", "kernel": "avx2", "padded": True}  # its widths are odd
    assert model_with(precision="float32").info().identity == released | {"precision": "float32"}
    assert not caplog.messages


def test_vnni_with_and_without_bfloat16_are_told_apart(model_with, monkeypatch):
    monkeypatch.setattr(int8, "passes_trial", lambda *_, **__: True)  # this processor may have neither
    without = model_with("avx512_vnni").info().identity
    with_it = model_with("avx512_vnni", "avx512_bf16").info().identity
    assert without["kernel"] == with_it["kernel"] == "vnni"
    assert without != with_it


@pytest.fixture(scope="module")
def exact(tiny_model):
    return LocalModel(name=str(tiny_model), precision="float32").complete([SCORED])[0].scores


@pytest.mark.parametrize("how", ["missing", "wrong"])
@pytest.mark.parametrize(
    ("calls", "instructions", "precision", "expected"),
    [
        ([ONEDNN], ["avx512_vnni"], "auto", {"precision": "int8", "kernel": "fbgemm"}),
        ([FBGEMM], [], "auto", {"precision": "int8", "kernel": "onednn"}),
        ([ONEDNN], [], "auto", {"precision": "int8", "kernel": "fbgemm"}),
        ([FBGEMM, ONEDNN], [], "auto", {"precision": "float32"}),
        ([FBGEMM, ONEDNN, INT_MM], [], "int8", {"precision": "float32"}),
        ([FLOAT], [], "auto", {"kernel": "avx2", "arithmetic": "rotation by 32, without oneDNN"}),
        ([FLOAT], [], "float32", {"precision": "float32", "arithmetic": "without oneDNN"}),
    ],
)
def test_a_call_that_fails_its_trial_is_replaced(
    model_with, exact, monkeypatch, caplog, how, calls, instructions, precision, expected
):
    for call in calls:
        spoil(monkeypatch, call, how)
    model = model_with(*instructions, precision=precision)
    assert model.complete([SCORED])[0].scores == pytest.approx(exact, rel=0.05)
    assert expected.items() <= model.info().identity.items()
    assert caplog.text.count("does not work in torch") == len(calls) + len(instructions)  # VNNI tries oneDNN too


def test_the_first_call_of_vector_math_is_too_small_for_several_threads(tiny_model):
    sizes = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__.rstrip("_") in {"cos", "sin", "exp", "log", "sqrt", "tanh", "erf"}:
                sizes.append(args[0].numel())
            return function(*args, **(kwargs or {}))

    with Recorder():
        LocalModel(name=str(tiny_model), device="cpu").complete(MIXED)
    assert sizes[0] == 1 < max(sizes)
