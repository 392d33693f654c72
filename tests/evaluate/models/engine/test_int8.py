import pytest
import torch

from evaluate.models.engine import int8
from evaluate.models.engine.int8 import Int8Product

KERNELS = [("int_mm", False), ("vnni", False), ("avx2", False), ("avx2", True)]


@pytest.fixture(params=KERNELS, ids=["int_mm", "vnni", "fbgemm", "onednn"])
def product(request, monkeypatch):
    kernel, many_rows = request.param
    if kernel == "avx2" and not int8.int8_kernel():
        pytest.skip("this processor has no AVX2")
    if kernel == "vnni" and int8.int8_kernel() != "vnni":
        pytest.skip("this processor has no VNNI")
    monkeypatch.setattr(int8, "int8_kernel", lambda: kernel)
    torch.manual_seed(0)
    return lambda weight, bias=None: Int8Product(weight, bias, many_rows)


@pytest.mark.parametrize("width", [256, 3420, 4304])
def test_outlying_channels_leave_the_product_close(product, width):
    x, weight, bias = torch.randn(20, width), torch.randn(48, width), torch.randn(48)
    x[:, 3] *= 100
    weight[:, 3] /= 100
    x[:, -1] *= 50
    exact = x @ weight.T + bias
    assert (product(weight, bias)(x) - exact).norm() < 0.03 * exact.norm()


def test_the_largest_values_do_not_saturate(product, monkeypatch):
    monkeypatch.setattr(int8, "_rotated", lambda rows: rows)
    x, weight = torch.ones(4, 50), torch.ones(16, 50)
    assert product(weight)(x) == pytest.approx(torch.full((4, 16), 50.0), rel=0.02)


def test_a_row_comes_out_the_same_beside_a_huge_one(product):
    x, multiply = torch.randn(9, 128), product(torch.randn(16, 128))
    x[1] *= 1e4
    assert torch.equal(multiply(x)[0], multiply(x[:1])[0])


def test_a_few_rows_come_out_as_they_do_among_many(product):
    x, multiply = torch.randn(600, 960), product(torch.randn(16, 960))
    among_many = multiply(x)
    assert all(torch.equal(multiply(x[:count]), among_many[:count]) for count in (1, 2, 7, 33))


@pytest.mark.skipif(int8.int8_kernel() != "vnni", reason="this processor has no VNNI")
def test_the_vnni_kernel_gives_the_plain_integer_product():
    x, weight = torch.randn(33, 256).mul(50).clamp(-127, 127), torch.randn(48, 256)
    assert torch.equal(int8._by_vnni(weight.clone())(x.clone()), int8._by_int_mm(weight)(x))
