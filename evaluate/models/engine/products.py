"""Floating-point matrix products on the CPU, through oneDNN."""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]


def has_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


class PackedProduct:
    """`x @ weight.T + bias`, with the weights laid out once instead of at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)
