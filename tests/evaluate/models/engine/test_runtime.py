import os
import platform
import resource
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from evaluate.models import LocalModel
from tests.evaluate.models.engine.test_engine import MIXED

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the calls are GNU's")]


@pytest.mark.parametrize("use", [LocalModel.engine, lambda model: model.complete(MIXED)], ids=["loading", "a call"])
def test_a_thread_keeps_no_team_of_openmp_threads(tiny_model, use):
    def threads_left():
        usual = torch.get_num_threads()
        torch.set_num_threads(2)
        before = set(os.listdir("/proc/self/task"))
        use(LocalModel(name=str(tiny_model), device="cpu"))
        left = set(os.listdir("/proc/self/task")) - before
        torch.set_num_threads(usual)
        return left

    LocalModel(name=str(tiny_model), device="cpu").complete(MIXED)  # the tokenizer starts threads of its own, once
    with ThreadPoolExecutor(1) as worker:
        assert not worker.submit(threads_left).result()


def fewest_faults(model):
    def faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        activations = [torch.ones(3 * 2**20) for _ in range(8)]
        del activations
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    LocalModel(name=str(model), device="cpu").engine()
    return min(faults() for _ in range(3))


def test_freed_memory_is_used_again_without_page_faults(tiny_model):
    """In a new process, since the count depends on what earlier tests left on the heap."""
    pages = 8 * 12 * 2**20 // resource.getpagesize()
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        assert process.submit(fewest_faults, tiny_model).result() < pages / 10
