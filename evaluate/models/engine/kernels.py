"""Faster matrix products for a model on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_BLOCK = 64
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

Product = Callable[[Tensor], Tensor]


def has_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


@functools.cache
def _rotation() -> Product:
    """Multiplies blocks of channels by a Hadamard matrix, whose entries are exact in bfloat16."""
    matrix = torch.ones(1, 1)
    while len(matrix) < _BLOCK:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    matrix /= _BLOCK**0.5
    if not has_bfloat16():
        return lambda blocks: blocks @ matrix
    product = PackedProduct(matrix.bfloat16(), None)
    return lambda blocks: product(blocks.bfloat16()).float()


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the rows and round them to int8, with a scale for each. Overwrites `rows`."""
    if rows.shape[1] % _BLOCK == 0:
        rows = _rotation()(rows.reshape(-1, _BLOCK)).view(rows.shape)
    scale = rows.abs().amax(1, keepdim=True).clamp_min_(1e-12).div_(127)
    return rows.div_(scale).round_().to(torch.int8), scale


class Int8Product:
    """`x @ weight.T + bias` in int8, with a scale for each token and each output channel.

    A few channels of a transformer's activations are far larger than the rest and would use up the eight bits.
    Rotating weights and activations by one orthogonal matrix spreads them out, and leaves the product as it is.
    The integer sums are exact, so a token's result does not depend on its batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        weight = weight.float()
        self._balance = weight.square().mean(0).clamp_min(1e-16).pow(0.25)
        quantized, scale = _quantize(weight / self._balance)
        self._weight, self._scale = quantized.T, scale.T
        self._bias = None if bias is None else bias.float()

    def __call__(self, x: Tensor) -> Tensor:
        quantized, scale = _quantize(x.reshape(-1, x.shape[-1]) * self._balance)
        y = torch._int_mm(quantized, self._weight).float().mul_(scale).mul_(self._scale)
        return (y if self._bias is None else y.add_(self._bias)).view(*x.shape[:-1], -1)


class PackedProduct:
    """The same in floating point, with the weights laid out for oneDNN once instead of at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias

    def __call__(self, x: Tensor) -> Tensor:
        return _product(x, self._weight, self._bias)


class _Joint:
    """Layers that read the same input, computed in one product."""

    def __init__(self, layers: Sequence[nn.Linear], make: Callable[[Tensor, Tensor | None], Product]) -> None:
        biases = [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        bias = torch.cat(biases) if any(layer.bias is not None for layer in layers) else None
        self._product = make(torch.cat([layer.weight for layer in layers]), bias)
        self._widths = [layer.out_features for layer in layers]
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._unread:
            self._unread = dict(enumerate(self._product(x).split_with_sizes(self._widths, -1)))
        y = self._unread.pop(index)
        self._input = x if self._unread else None
        return y


class _FastLinear(nn.Module):
    def __init__(self, product: Product, like: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features, self.out_features = like.in_features, like.out_features
        self.weight = torch.empty(0, dtype=dtype)  # model code reads `weight.dtype`
        self._product = product

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


@torch.no_grad()
def speed_up(model: Any, precision: str) -> None:
    """Replace the model's linear layers. With int8, all else becomes float32."""
    has_float32 = torch.cpu.get_capabilities().get("avx2") and torch.backends.mkldnn.is_available()
    if not {"int8": True, "bfloat16": has_bfloat16(), "float32": has_float32}.get(precision):
        return
    make = Int8Product if precision == "int8" else PackedProduct
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    # nn.MultiheadAttention reads its layer's weights itself; the exact type test passes over that subclass.
    for parent in [module for module in model.modules() if type(module) is not nn.Linear]:
        layers = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
        for names in _SIBLINGS:
            if all(name in layers for name in names) and len({layers[name].in_features for name in names}) == 1:
                joint = _Joint([layers[name] for name in names], make)
                for index, name in enumerate(names):
                    setattr(parent, name, _FastLinear(functools.partial(joint.part, index), layers.pop(name), dtype))
        for name, layer in layers.items():
            setattr(parent, name, _FastLinear(make(layer.weight, layer.bias), layer, dtype))
    if precision == "int8":
        model.float()
    vision = getattr(model.config, "vision_config", None)
    if precision != "float32" and has_bfloat16() and vision is not None and vision._attn_implementation == "sdpa":
        vision._attn_implementation = "bfloat16_products"


def _attention_by_products(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attention among an image's patches through oneDNN, a third faster than torch's kernel where bfloat16 is."""
    if mask is not None or options.get("is_causal", getattr(module, "is_causal", True)) or query.shape != key.shape:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    scaled = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    centred = key - key.mean(2, keepdim=True)  # leaves the softmax as it is, and the scores small
    parts = (part.bfloat16().contiguous().flatten(0, 1) for part in (scaled, centred, value.transpose(2, 3)))
    heads = [_product(_product(q, k).softmax(-1), v) for q, k, v in zip(*parts, strict=True)]
    return torch.stack(heads).view(query.shape).transpose(1, 2).to(query.dtype).contiguous(), None


AttentionInterface.register("bfloat16_products", _attention_by_products)
AttentionMaskInterface.register("bfloat16_products", sdpa_mask)
