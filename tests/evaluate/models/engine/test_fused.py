"""The compiled int8 kernel must change no result, or cached replies would no longer be the model's."""

import pytest
import torch

from evaluate.models import LocalModel
from evaluate.models.engine import fused, int8
from evaluate.models.engine.fused import FusedProduct
from evaluate.models.engine.int8 import Int8Product, int8_product
from tests.evaluate.models.engine.test_engine import MIXED
from tests.evaluate.models.engine.test_kernels import forget_trials

pytestmark = pytest.mark.skipif(not fused.can_build(), reason="the fused kernel needs Linux, AVX2 and gcc")
where_it_is_used = pytest.mark.skipif(not int8._fused_build(True), reason="this processor has faster kernels")
INSTRUCTIONS = {
    fused.AVX2: ["avx2"],
    fused.AVX512: ["avx2", "avx512_f", "avx512_bw"],
    fused.VNNI: ["avx2", "avx512_f", "avx512_vnni"],
    fused.VNNI_BFLOAT16: ["avx2", "avx512_f", "avx512_vnni", "avx512_bf16"],
}


def pretend(monkeypatch, instructions):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(instructions, True))


@pytest.fixture(params=INSTRUCTIONS, ids=lambda build: INSTRUCTIONS[build][-1])
def build(request, monkeypatch):
    """Each build that this processor can run, with the engine told of no other instructions."""
    cpu, instructions = torch.cpu.get_capabilities(), INSTRUCTIONS[request.param]
    if not all(cpu.get(name) for name in instructions) or cpu.get("amx_int8"):
        pytest.skip(f"it needs {instructions[-1]}, and no AMX")
    pretend(monkeypatch, instructions)
    forget_trials()
    yield request.param
    forget_trials()


@pytest.fixture
def built_anew():
    for cached in (fused._compiled, int8._fusing_works):
        cached.cache_clear()
    yield
    int8._fusing_works.cache_clear()


def test_whole_numbers_are_multiplied_exactly(build):
    torch.manual_seed(0)
    largest = 64 if build in (fused.AVX2, fused.AVX512) else 127
    x, weights = torch.randint(-127, 128, (301, 960)), torch.randint(-largest, largest + 1, (96, 960))
    x[:, 0], weights[0] = 127, largest
    ones, unturned = torch.ones(96), torch.eye(build.block)
    product = FusedProduct(build, weights.to(torch.int8), ones, ones, torch.ones(960), unturned, half_up=False)
    for rows in (*range(10), 301):
        assert torch.equal(product(x[:rows]), (x[:rows] @ weights.T + 1).float())


@pytest.mark.parametrize("many_rows", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_gives_torchs_results_to_the_last_bit(build, many_rows, has_bias):
    torch.manual_seed(0)
    x, weight = torch.randn(4001, 2, 960).transpose(0, 1), torch.randn(96, 960).bfloat16()
    x *= (3 * torch.randn(x.shape)).exp()  # with sizes so far apart, the order of the rotation's sums shows
    x[0, 0], bias = 0, torch.randn(96).bfloat16() if has_bias else None
    product = int8_product(weight, bias, many_rows)
    assert isinstance(product, FusedProduct)
    assert torch.equal(product(x), Int8Product(weight, bias, many_rows)(x))
    with pytest.raises(ValueError, match="takes 960 channels, and got 64"):
        product(x[..., :64])


def test_a_layer_of_another_size_is_left_to_torch(build):
    for shape in ((build.panel * 3 // 2, build.block), (build.panel, build.block * 3 // 2)):
        assert isinstance(int8_product(torch.randn(shape), None), Int8Product)


@pytest.mark.parametrize(("kernel", "instructions"), [("vnni", ["avx512_vnni", "amx_int8"]), ("avx2", ["avx512_vnni"])])
def test_a_processor_with_faster_instructions_is_left_to_torch(monkeypatch, kernel, instructions):
    pretend(monkeypatch, ["avx2", *instructions])
    monkeypatch.setattr(int8, "int8_kernel", lambda: kernel)
    assert int8._fused_build(many_rows=False) is None


@where_it_is_used
@pytest.mark.parametrize("gcc", ["missing", "broken"])
def test_a_model_replies_alike_without_it(tiny_model, monkeypatch, tmp_path, caplog, request, gcc):
    def replies():
        return [(one.text, one.logprob) for one in LocalModel(name=str(tiny_model), precision="int8").complete(MIXED)]

    expected = replies()
    request.getfixturevalue("built_anew")
    monkeypatch.setenv("PATH", str(tmp_path))
    if gcc == "broken":
        (tmp_path / "gcc").write_text("#!/bin/sh\necho no assembler >&2\nexit 1\n")
        (tmp_path / "gcc").chmod(0o755)
    assert replies() == expected
    assert caplog.text.count("gcc fails: no assembler") == len(caplog.messages) == (gcc == "broken")


@where_it_is_used
def test_it_is_not_used_where_torch_rounds_otherwise(built_anew, monkeypatch, caplog):
    rounded = Int8Product.__call__
    monkeypatch.setattr(Int8Product, "__call__", lambda self, x: rounded(self, x) * (1 + 2**-23))
    assert isinstance(int8_product(torch.randn(32, 64), None), Int8Product)
    assert "rounds in another way" in caplog.text
