"""Serves requests from a loaded model, on the fast path where the architecture allows.

A tolerance cannot decide that alone: in int8 or bfloat16, rounding moves the logits as far as a wrong mask does. So
what the model hands its decoder is examined exactly, and the logits are compared last.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from evaluate.data.images import Picture
from evaluate.models.engine import identity
from evaluate.models.engine.chat import ChatTemplate, RejectedInput, is_out_of_memory
from evaluate.models.engine.fallback import BatchedGenerate
from evaluate.models.engine.runtime import release_threads
from evaluate.models.engine.shared import SharedPrefixes
from evaluate.models.protocol import Failure, Reply, Request, Result, Turn

_USUAL_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
_COMPARED_TOKENS = 32
log = logging.getLogger(__name__)
_OVERFLOW = Failure("unsupported", "the model's logits are not finite; set its precision to bfloat16 or float32")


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


class Engine:
    """Calls from several threads take turns: they would share the pool of keys and values, and the tokenizer."""

    def __init__(
        self,
        model: Any,
        processor: Any,
        memory_bytes: int,
        feature_folder: Path | None = None,
        *,
        exact: bool = True,
        image_size: int | None = None,
        reasoning_tokens: int = 0,
    ) -> None:
        """`exact` says that the model computes in float32, so that the fast path must agree closely."""
        self.model, self.template = model, ChatTemplate(processor, image_size, reasoning_tokens)
        self._sees = processor is not self.template.tokenizer
        self._turn = threading.Lock()
        plain = BatchedGenerate(model, self.template)
        self.path: SharedPrefixes | BatchedGenerate = plain
        try:
            fast = SharedPrefixes(model, self.template, memory_bytes, feature_folder)
            if model.config.get_text_config().model_type not in identity.TESTED.get(model.config.model_type, ()):
                check_fit(model, fast, plain, self._sees, exact)
            self.path = fast
        except Exception as error:  # a foreign architecture can fail in any way, and all mean the same here
            log.warning(
                "%s does not fit the fast path (%s: %s). Using batched generate, which is several times slower.",
                *(type(model).__name__, type(error).__name__, error),
            )
        self._batch_size = self.path.batch_size
        self._finished = 0

    def under_way(self) -> float:
        """How many requests' worth of the present call is done. Any thread may ask, and none waits."""
        return self._finished + (self.path.under_way() if isinstance(self.path, SharedPrefixes) else 0)

    @torch.inference_mode()
    def complete(self, requests: Sequence[Request]) -> list[Result]:
        results: dict[str, Result] = {}
        distinct = {request.key: request for request in requests}
        if not self._sees:
            blind = Failure("unsupported", "the model takes no images")
            results = {key: blind for key, request in distinct.items() if request.images}
        queue = sorted((request for key, request in distinct.items() if key not in results), key=self._order)
        while queue:
            with self._turn:
                batch = queue[: self._batch_size]
                answered = self._attempt(batch)
                release_threads()
            if answered is not None:
                results.update(zip((request.key for request in batch), answered, strict=True))
                del queue[: len(batch)]
                self._finished = len(results) if queue else 0
        return [results[request.key] for request in requests]

    def _order(self, request: Request) -> Any:
        if isinstance(self.path, BatchedGenerate):  # padding is the cost there
            return len(request.images), request.max_tokens, sum(len(turn.text) for turn in request.turns)
        return [(turn.role, [image.digest for image in turn.images], turn.text) for turn in request.turns]

    def _attempt(self, batch: list[Request]) -> list[Result] | None:
        """The results, or None when the batch size had to be halved."""
        began = time.perf_counter()
        try:
            results = self._sparing_others(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.path.shrink()
            if len(batch) == 1:
                return [Failure("memory", "out of memory on one request; lower image_size, or use a smaller model")]
            self._batch_size = len(batch) // 2
            log.warning("Out of memory. Going on with batches of %d.", self._batch_size)
            return None
        results = [_OVERFLOW if isinstance(one, Reply) and not one.is_finite else one for one in results]
        # A generated token takes about as long as four tokens of a prompt.
        weights = [1 + result.usage.prompt_tokens + 4 * result.usage.completion_tokens for result in results]
        unit = (time.perf_counter() - began) / sum(weights)
        return [replace(r, usage=replace(r.usage, seconds=unit * w)) for r, w in zip(results, weights, strict=True)]

    def _sparing_others(self, batch: list[Request]) -> list[Result]:
        """A request that the model rejects fails alone."""
        try:
            return self.path.complete(batch)
        except RejectedInput as error:
            if len(batch) == 1:
                return [Failure("rejected", str(error))]
        middle = len(batch) // 2
        return self._sparing_others(batch[:middle]) + self._sparing_others(batch[middle:])
