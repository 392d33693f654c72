"""Decides whether the fast path computes what an unknown architecture does.

A tolerance cannot decide that alone: in int8 or bfloat16, rounding moves the logits as far as a wrong mask does. So
what the model hands its decoder is examined exactly, and the logits are compared last.
"""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from evaluate.data.images import Picture
from evaluate.models.engine.fallback import BatchedGenerate
from evaluate.models.engine.shared import SharedPrefixes
from evaluate.models.protocol import Request, Turn

_USUAL_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
_COMPARED_TOKENS = 32


@torch.inference_mode()
def check_fit(model: Any, fast: SharedPrefixes, plain: BatchedGenerate, sees: bool, exact: bool) -> None:
    """Raises, with the reason, unless it fits. `exact` says that the model computes in float32."""
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if other_layers := layers - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has layers of the type {min(other_layers)}")
    for request in _trials(sees):
        inputs, prompt = plain.inputs([request], [""]), fast.prompter(request, "")
        if inputs["input_ids"][0].tolist() != prompt.tokens:
            raise ValueError("its processor builds prompts in another way")
        given, hidden, logits = _watched_pass(model, inputs)
        _check_inputs(given, prompt.positions)
        if not torch.allclose(model.get_output_embeddings()(hidden).float(), logits.float(), rtol=1e-4, atol=1e-4):
            raise ValueError("it scales or caps its logits")
        expected = logits[0, -_COMPARED_TOKENS:].float()
        found = fast.decoder.logits(fast.decoder.prefill([prompt])[0][-_COMPARED_TOKENS:]).float()
        if not (found - expected).norm() <= (1e-3 if exact else 0.05) * expected.norm():
            raise ValueError("its logits come out differently")


def _trials(sees: bool) -> list[Request]:
    """One image, and two of different shapes in different turns."""
    wide, tall = ((_patchwork(160, 96),), (_patchwork(96, 128),)) if sees else ((), ())
    first = Turn("user", "What is in the middle?", wide)
    return [Request((first,)), Request((first, Turn("assistant", "Squares."), Turn("user", "And here?", tall)))]


def _patchwork(width: int, height: int) -> Picture:
    colours = np.random.default_rng(width).integers(0, 256, (height // 8, width // 8, 3), dtype=np.uint8)
    return Picture.of(Image.fromarray(colours).resize((width, height)))


def _watched_pass(model: Any, inputs: dict[str, Tensor]) -> tuple[dict[str, Any], Tensor, Tensor]:
    """What the decoder was given and what it returned in the model's own forward pass, and the logits."""
    calls = []
    hook = model.get_decoder().register_forward_hook(
        lambda _, arguments, given, output: calls.append((given, output.last_hidden_state)), with_kwargs=True
    )
    try:
        logits = model(**inputs).logits
    finally:
        hook.remove()
    ((given, hidden),) = calls
    return given, hidden, logits


def _check_inputs(given: dict[str, Any], positions: Tensor) -> None:
    for name, value in given.items():
        if name not in _USUAL_INPUTS and _tensors(value):
            raise ValueError(f"its decoder also takes {name}")
    for mask in _tensors(given.get("attention_mask")):
        visible = mask if mask.dtype == torch.bool else mask == 0
        if mask.ndim == 4 and visible.triu(1).any():
            raise ValueError("some of its tokens attend to later ones")
    for own in _tensors(given.get("position_ids")):
        if not torch.equal(own.flatten(0, -2)[-len(positions) :].cpu(), positions):
            raise ValueError("it numbers its positions in another way")


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []
