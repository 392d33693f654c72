"""Serves requests from a loaded model, on the fast path where the architecture allows."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from evaluate.data.images import Picture
from evaluate.models.engine.chat import ChatTemplate
from evaluate.models.engine.fallback import BatchedGenerate
from evaluate.models.engine.limits import is_out_of_memory
from evaluate.models.engine.shared import SharedPrefixes
from evaluate.models.protocol import Failure, Request, Result, Turn

log = logging.getLogger(__name__)

_TESTED = {("idefics3", "llama"), ("llava", "llama"), ("llama", "llama"), ("qwen2_vl", "qwen2_vl_text")}
"""Model and decoder types that the tests hold to `generate`. Others are compared with their own forward pass."""


class Engine:
    def __init__(
        self, model: Any, processor: Any, memory_bytes: int, feature_folder: Path | None = None, exact: bool = True
    ) -> None:
        """`exact` says that the model computes in float32, so that the fast path must agree closely."""
        self.model, self.template = model, ChatTemplate(processor)
        self._sees = processor is not self.template.tokenizer
        self.path: SharedPrefixes | BatchedGenerate = BatchedGenerate(model, self.template)
        try:
            fast = SharedPrefixes(model, self.template, memory_bytes, feature_folder)
            if (model.config.model_type, model.config.get_text_config().model_type) not in _TESTED:
                self._compare(fast, BatchedGenerate(model, self.template), 1e-3 if exact else 0.05)
            self.path = fast
        except Exception as error:  # a foreign architecture can fail in any way, and all mean the same here
            log.warning(
                "%s does not fit the fast path (%s: %s). Using batched generate, which is several times slower.",
                *(type(model).__name__, type(error).__name__, error),
            )
        self._batch_size = self.path.batch_size

    @torch.inference_mode()
    def _compare(self, fast: SharedPrefixes, plain: BatchedGenerate, tolerance: float) -> None:
        images = (Picture.of(Image.radial_gradient("L")),) if self._sees else ()
        request = Request((Turn("user", "What is in the middle?", images),))
        inputs, prompt = plain.inputs([request], [""]), fast.prompter(request, "")
        if inputs["input_ids"][0].tolist() != prompt.tokens:
            raise ValueError("its processor builds prompts in another way")
        expected = self.model(**inputs).logits[0, -4:].float()
        found = fast.decoder.logits(fast.decoder.prefill([prompt])[0][-4:]).float()
        if not (found - expected).norm() <= tolerance * expected.norm():
            raise ValueError("its logits come out differently")

    @torch.inference_mode()
    def complete(self, requests: Sequence[Request]) -> list[Result]:
        results: dict[str, Result] = {}
        distinct = {request.key: request for request in requests}
        if not self._sees:
            blind = Failure("unsupported", "the model takes no images")
            results = {key: blind for key, request in distinct.items() if request.images}
        queue = sorted((request for key, request in distinct.items() if key not in results), key=self._order)
        while queue:
            batch = queue[: self._batch_size]
            answered = self._attempt(batch)
            if answered is not None:
                results.update(zip((request.key for request in batch), answered, strict=True))
                del queue[: len(batch)]
        return [results[request.key] for request in requests]

    def _order(self, request: Request) -> Any:
        if isinstance(self.path, BatchedGenerate):  # padding is the cost there
            return len(request.images), request.max_tokens, sum(len(turn.text) for turn in request.turns)
        return [(turn.role, [image.digest for image in turn.images], turn.text) for turn in request.turns]

    def _attempt(self, batch: list[Request]) -> list[Result] | None:
        """The results, or None when the batch size had to be halved."""
        began = time.perf_counter()
        try:
            results = self.path.complete(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.path.shrink()
            if len(batch) == 1:
                return [Failure("memory", "out of memory on one request; use a smaller model or no image splitting")]
            self._batch_size = len(batch) // 2
            log.warning("Out of memory. Going on with batches of %d.", self._batch_size)
            return None
        # A generated token takes about as long as four tokens of a prompt.
        weights = [1 + result.usage.prompt_tokens + 4 * result.usage.completion_tokens for result in results]
        unit = (time.perf_counter() - began) / sum(weights)
        return [replace(r, usage=replace(r.usage, seconds=unit * w)) for r, w in zip(results, weights, strict=True)]
