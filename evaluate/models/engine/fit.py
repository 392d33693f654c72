"""Examines whether an architecture that the tests do not cover can take the fast path.

A tolerance cannot decide that alone: in int8 or bfloat16, rounding moves the logits as far as a wrong mask does. So
what the model hands its decoder is examined exactly, and the logits are compared last.
"""

from dataclasses import dataclass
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
"""The logits are compared at so many of a prompt's last tokens, which depend on all before them."""
_EXACT_TOLERANCE = 1e-3
"""In float32, the two paths differ only in the order of their sums."""
_ROUNDED_TOLERANCE = 0.05
"""In int8 or bfloat16, rounding alone moves the logits by a few per cent."""


@dataclass(frozen=True, slots=True)
class _OwnPass:
    """What happened in the model's own forward pass."""

    decoder_inputs: dict[str, Any]
    hidden: Tensor
    """What the decoder returned."""
    logits: Tensor


@torch.inference_mode()
def check_fit(model: Any, fast: SharedPrefixes, plain: BatchedGenerate, sees: bool, exact: bool) -> None:
    """Raises, with the reason, unless the model fits. `exact` says that it computes in float32."""
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if other_layers := layers - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has layers of the type {min(other_layers)}")
    tolerance = _EXACT_TOLERANCE if exact else _ROUNDED_TOLERANCE
    for request in _trials(sees):
        inputs = plain.inputs([request], [""])
        prompt = fast.prompter(request, "")
        if inputs["input_ids"][0].tolist() != prompt.tokens:
            raise ValueError("its processor builds prompts in another way")

        own = _watched_pass(model, inputs)
        _check_inputs(own.decoder_inputs, prompt.positions)
        unscaled = model.get_output_embeddings()(own.hidden)
        if not torch.allclose(unscaled.float(), own.logits.float(), rtol=1e-4, atol=1e-4):
            raise ValueError("it scales or caps its logits")

        (slots,) = fast.decoder.prefill([prompt])
        found = fast.decoder.logits(slots[-_COMPARED_TOKENS:]).float()
        expected = own.logits[0, -_COMPARED_TOKENS:].float()
        if not (found - expected).norm() <= tolerance * expected.norm():  # NaN fails too
            raise ValueError("its logits come out differently")


def _trials(sees: bool) -> list[Request]:
    """Makes one request with an image, and one with two images of different shapes in different turns."""
    wide = (_patchwork(160, 96),) if sees else ()
    tall = (_patchwork(96, 128),) if sees else ()
    first = Turn("user", "What is in the middle?", wide)
    return [Request((first,)), Request((first, Turn("assistant", "Squares."), Turn("user", "And here?", tall)))]


def _patchwork(width: int, height: int) -> Picture:
    colours = np.random.default_rng(width).integers(0, 256, (height // 8, width // 8, 3), dtype=np.uint8)
    return Picture.of(Image.fromarray(colours).resize((width, height)))


def _watched_pass(model: Any, inputs: dict[str, Tensor]) -> _OwnPass:
    calls = []

    def watch(decoder: Any, arguments: Any, given: dict[str, Any], output: Any) -> None:
        calls.append((given, output.last_hidden_state))

    hook = model.get_decoder().register_forward_hook(watch, with_kwargs=True)
    try:
        logits = model(**inputs).logits
    finally:
        hook.remove()
    ((given, hidden),) = calls
    return _OwnPass(decoder_inputs=given, hidden=hidden, logits=logits)


def _check_inputs(given: dict[str, Any], positions: Tensor) -> None:
    """Raises if the model gives its decoder anything that the fast path would not."""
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
    """Collects the tensors at any depth of a value."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []
