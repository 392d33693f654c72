"""Puts faster matrix products into a model on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from evaluate.models.engine.int8 import PackedProduct, Product, has_products, int8_product, linear

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""The layers in each of these groups read the same input."""
_MakeProduct = Callable[[Tensor, Tensor | None], Product]
"""It takes a layer's weights and its bias."""


class _JoinedLayers:
    """Layers that read the same input, computed in one product."""

    def __init__(self, layers: Sequence[nn.Linear], make: _MakeProduct) -> None:
        biases: list[Tensor] = [
            layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers
        ]
        bias = torch.cat(biases) if any(layer.bias is not None for layer in layers) else None
        self._product = make(torch.cat([layer.weight for layer in layers]), bias)
        self._widths = [layer.out_features for layer in layers]
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        """Returns one layer's output. The first call computes all of them, and keeps the rest until they are read."""
        if x is not self._input or index not in self._unread:
            self._unread = dict(enumerate(self._product(x).split_with_sizes(self._widths, -1)))
        y = self._unread.pop(index)
        self._input = x if self._unread else None
        return y


class _FastLinear(nn.Module):
    def __init__(self, product: Product, like: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_features = like.in_features
        self.out_features = like.out_features
        self.weight = torch.empty(0, dtype=dtype)  # model code reads `weight.dtype`
        self._product = product

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


@torch.no_grad()
def speed_up(model: Any, precision: str) -> None:
    """Replace the model's linear layers. With int8, all else becomes float32."""
    if precision == "float16" or (precision != "int8" and not has_products(precision)):
        return
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    # The list holds no linear layer, so that each one's weights are freed as soon as it is replaced.
    parents = [(path, module) for path, module in model.named_modules() if type(module) is not nn.Linear]
    for path, parent in parents:
        make: _MakeProduct = PackedProduct
        if precision == "int8":
            reads_images = "vision" in path or "visual" in path
            make = functools.partial(int8_product, many_rows=reads_images)
        _replace_layers(parent, make, dtype)
    if precision == "int8":
        model.float()
    vision = getattr(model.config, "vision_config", None)
    if vision and vision._attn_implementation == "sdpa" and precision != "float32" and has_products("bfloat16"):
        vision._attn_implementation = "bfloat16_products"


def _replace_layers(parent: nn.Module, make: _MakeProduct, dtype: torch.dtype) -> None:
    """Replaces the linear layers directly under a module. Siblings share one product."""
    # nn.MultiheadAttention reads its layer's weights itself; the exact type test passes over that subclass.
    layers = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
    for names in _SIBLINGS:
        if not _can_be_joined(names, layers):
            continue
        joined = _JoinedLayers([layers[name] for name in names], make)
        for index, name in enumerate(names):
            product = functools.partial(joined.part, index)
            setattr(parent, name, _FastLinear(product, like=layers.pop(name), dtype=dtype))
    for name, layer in layers.items():
        setattr(parent, name, _FastLinear(make(layer.weight, layer.bias), like=layer, dtype=dtype))


def _can_be_joined(names: Sequence[str], layers: dict[str, nn.Linear]) -> bool:
    if not all(name in layers for name in names):
        return False
    input_widths = {layers[name].in_features for name in names}
    return len(input_widths) == 1


def _attention_by_products(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attends among an image's patches through oneDNN, which in bfloat16 is a third faster than torch's kernel."""
    causal = options.get("is_causal", getattr(module, "is_causal", True))
    if attention_mask is not None or causal or query.shape != key.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scaled = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    centred = key - key.mean(2, keepdim=True)  # leaves the softmax as it is, and the scores small
    heads = []
    for queries, keys, values in zip(_heads(scaled), _heads(centred), _heads(value.transpose(2, 3)), strict=True):
        heads.append(linear(linear(queries, keys).softmax(-1), values))
    output = torch.stack(heads).view(query.shape).transpose(1, 2)
    return output.to(query.dtype).contiguous(), None


def _heads(states: Tensor) -> Tensor:
    """Returns one bfloat16 matrix for each head of each image."""
    return states.bfloat16().contiguous().flatten(0, 1)


AttentionInterface.register("bfloat16_products", _attention_by_products)
AttentionMaskInterface.register("bfloat16_products", sdpa_mask)
