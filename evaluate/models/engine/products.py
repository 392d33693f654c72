"""Floating-point matrix products on the CPU, through oneDNN, and the trial that every private torch call must pass."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

log = logging.getLogger(__name__)
Product = Callable[[Tensor], Tensor]


def passes_trial(name: str, multiply: Callable[[Tensor, Tensor], Tensor], tolerance: float) -> bool:
    """Whether `multiply(x, weight)` gives `x @ weight.T`, for whole numbers up to 127. If not, this says so.

    torch may drop or change a private call in any release.
    """
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 64, generator=random, dtype=torch.float32)
    weight[0] = 1  # with the first row of x, the largest sum that a kernel must hold
    try:
        for rows in (1, 40):
            x = torch.randint(-127, 128, (rows, 64), generator=random).float()
            x[0] = 127
            exact = x @ weight.T
            errors = (multiply(x, weight.clone()).float() - exact).norm(dim=1)
            if not (errors <= tolerance * exact.norm(dim=1)).all():
                raise ValueError("it gives wrong results")
    except Exception as error:  # a call that has changed can fail in any way, and all mean the same here
        cause = str(error).strip().partition("\n")[0]
        log.warning("%s does not work in torch %s (%s). Using a slower kernel.", name, torch.__version__, cause)
        return False
    return True


def expects_products(precision: str) -> bool:
    """Whether this processor and this build of torch should have oneDNN's products in float32 or bfloat16."""
    instructions = "avx512_bf16" if precision == "bfloat16" else "avx2"
    return bool(torch.cpu.get_capabilities().get(instructions)) and torch.backends.mkldnn.is_available()


@functools.cache
def has_products(precision: str) -> bool:
    """Whether it has them, and they work."""
    dtype = getattr(torch, precision)

    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        """In both of the ways that the engine does: packed with a bias, and as the weights lie."""
        x, weight, bias = x.to(dtype), weight.to(dtype), 100 * weight[:, 0].to(dtype)
        return (PackedProduct(weight, bias)(x).float() - bias + linear(x, weight)) / 2

    tolerance = 0.02 if precision == "bfloat16" else 1e-4
    return expects_products(precision) and passes_trial(f"oneDNN's {precision} product", multiply, tolerance)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


class PackedProduct:
    """`x @ weight.T + bias`, with the weights laid out once instead of at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)
