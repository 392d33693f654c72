"""How many operations the engine's work needed, and how many the processor can do."""

import time
from collections.abc import Callable
from typing import Any

import torch

from evaluate.models.engine.engine import Engine
from evaluate.models.engine.int8 import PackedProduct, int8_kernel
from evaluate.models.engine.shared import SharedPrefixes


def _weights(module: Any) -> int:
    return sum(layer.in_features * layer.out_features for layer in module.modules() if hasattr(layer, "in_features"))


def useful_operations(engine: Engine) -> float:
    """Those of the linear layers and attention so far, for each distinct image and prefix once, without padding."""
    assert isinstance(engine.path, SharedPrefixes)
    model = engine.model
    work = engine.path.decoder.work
    text = model.config.get_text_config()
    vision = model.config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2
    tower = next(module for name, module in model.base_model.named_children() if "vision" in name)
    image = patches * _weights(tower) + 2 * vision.num_hidden_layers * patches**2 * vision.hidden_size
    decoder = (
        work.tokens * _weights(model.get_decoder()) + 2 * work.attended * text.num_hidden_layers * text.hidden_size
    )
    return 2.0 * (engine.path.images.encoded * image + decoder + work.logits * _weights(model.get_output_embeddings()))


def matrix_rate(precision: str, device: str) -> float:
    """Operations a second in one large product, with nothing around it: the best of several tries."""
    rows, inner, outer = (8192, 8192, 8192) if device == "cuda" else (1024, 1024, 3072)
    product = _product(precision, torch.randn(rows, inner, device=device), torch.randn(outer, inner, device=device))
    best = float("inf")
    for _ in range(20):
        began = time.perf_counter()
        float(product()[0, 0])  # reading it waits for an accelerator
        best = min(best, time.perf_counter() - began)
    return 2 * rows * inner * outer / best


def _product(precision: str, x: torch.Tensor, weight: torch.Tensor) -> Callable[[], Any]:
    if precision != "int8":
        x = x.to(getattr(torch, precision))
        weight = weight.to(getattr(torch, precision))
        if x.is_cpu:
            packed = PackedProduct(weight, None)
            return lambda: packed(x)
        return lambda: x @ weight.T
    x = (10 * x).to(torch.int8)
    weight = (10 * weight).to(torch.int8)
    if int8_kernel() == "vnni":
        return lambda: torch._int_mm(x, weight.T)
    unsigned = x.to(torch.uint8)
    ready = torch.ops.onednn.qlinear_prepack(weight, None)
    ones = torch.ones(len(weight))
    return lambda: torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, 0, ready, ones, (0 * ones).long(), None, 1.0, 0, torch.float32, "none", [], ""
    )
