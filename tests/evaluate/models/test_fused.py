"""The compiled int8 kernel must change no result, or cached replies would no longer be the model's."""

import pytest
import torch

from evaluate.models import LocalModel
from evaluate.models.engine import fused, int8
from evaluate.models.engine.fused import FusedProduct
from evaluate.models.engine.int8 import Int8Product, int8_product
from tests.evaluate.models.test_engine import MIXED

pytestmark = pytest.mark.skipif(not fused.can_build(), reason="the fused kernel needs Linux, AVX2 and gcc")
where_it_is_used = pytest.mark.skipif(not int8._suits_fusing(True), reason="this processor has faster kernels")


@pytest.fixture
def built_anew():
    for cached in (fused._compiled, int8._fusing_works):
        cached.cache_clear()
    yield
    int8._fusing_works.cache_clear()


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 301])
def test_whole_numbers_are_multiplied_exactly(rows):
    torch.manual_seed(0)
    x, weights = torch.randint(-127, 128, (rows, 960)), torch.randint(-64, 65, (48, 960))
    x[:, 0], weights[0] = 127, 64
    product = FusedProduct(
        weights.to(torch.int8), torch.ones(48), torch.ones(48), torch.ones(960), torch.eye(32), False
    )
    assert torch.equal(product(x), (x @ weights.T + 1).float())


@where_it_is_used
@pytest.mark.parametrize("many_rows", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_gives_torchs_results_to_the_last_bit(many_rows, has_bias):
    torch.manual_seed(0)
    x, weight = torch.randn(1001, 2, 960).transpose(0, 1), torch.randn(80, 960).bfloat16()
    x[0, 0], x[0, 1], bias = 0, 1e4 * x[0, 1], torch.randn(80).bfloat16() if has_bias else None
    product = int8_product(weight, bias, many_rows)
    assert isinstance(product, FusedProduct)
    assert torch.equal(product(x), Int8Product(weight, bias, many_rows)(x))
    with pytest.raises(ValueError, match="takes 960 channels, and got 64"):
        product(x[..., :64])


@pytest.mark.parametrize("shape", [(17, 64), (16, 48)])
def test_a_layer_of_another_size_is_left_to_torch(shape):
    assert isinstance(int8_product(torch.randn(shape), None), Int8Product)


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
    assert isinstance(int8_product(torch.randn(16, 32), None), Int8Product)
    assert "rounds in another way" in caplog.text
