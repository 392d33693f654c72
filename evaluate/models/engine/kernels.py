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


class _JoinedLayers:
    """Layers that read the same input, computed in one product."""

    def __init__(self, layers: Sequence[nn.Linear], make: Callable[[Tensor, Tensor | None], Product]) -> None:
        biases: list[Tensor] = [
            layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers
        ]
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
    if precision == "float16" or (precision != "int8" and not has_products(precision)):
        return
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    # nn.MultiheadAttention reads its layer's weights itself; the exact type test passes over that subclass.
    for path, parent in [(path, module) for path, module in model.named_modules() if type(module) is not nn.Linear]:
        make: Callable[[Tensor, Tensor | None], Product] = PackedProduct
        if precision == "int8":
            make = functools.partial(int8_product, many_rows="vision" in path or "visual" in path)
        layers = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
        for names in _SIBLINGS:
            if all(name in layers for name in names) and len({layers[name].in_features for name in names}) == 1:
                joint = _JoinedLayers([layers[name] for name in names], make)
                for index, name in enumerate(names):
                    setattr(parent, name, _FastLinear(functools.partial(joint.part, index), layers.pop(name), dtype))
        for name, layer in layers.items():
            setattr(parent, name, _FastLinear(make(layer.weight, layer.bias), layer, dtype))
    if precision == "int8":
        model.float()
    vision = getattr(model.config, "vision_config", None)
    if vision and vision._attn_implementation == "sdpa" and precision != "float32" and has_products("bfloat16"):
        vision._attn_implementation = "bfloat16_products"


def _attention_by_products(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attention among an image's patches through oneDNN, a third faster than torch's kernel where bfloat16 is."""
    causal = options.get("is_causal", getattr(module, "is_causal", True))
    if attention_mask is not None or causal or query.shape != key.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scaled = query * (options.get("scaling") or query.shape[-1] ** -0.5)
    centred = key - key.mean(2, keepdim=True)  # leaves the softmax as it is, and the scores small
    parts = (part.bfloat16().contiguous().flatten(0, 1) for part in (scaled, centred, value.transpose(2, 3)))
    heads = [linear(linear(q, k).softmax(-1), v) for q, k, v in zip(*parts, strict=True)]
    return torch.stack(heads).view(query.shape).transpose(1, 2).to(query.dtype).contiguous(), None


AttentionInterface.register("bfloat16_products", _attention_by_products)
AttentionMaskInterface.register("bfloat16_products", sdpa_mask)
