"""Serves requests from a loaded model, on the fast path where the architecture allows."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from evaluate.models.engine import identity
from evaluate.models.engine.chat import ChatTemplate, RejectedInput, is_out_of_memory
from evaluate.models.engine.fallback import BatchedGenerate
from evaluate.models.engine.fit import check_fit
from evaluate.models.engine.runtime import release_threads
from evaluate.models.engine.shared import SharedPrefixes
from evaluate.models.protocol import Failure, Reply, Request, Result

log = logging.getLogger(__name__)
_GENERATED_TOKEN_COST = 4
"""A generated token takes about as long as four tokens of a prompt."""
_OVERFLOW = Failure("unsupported", "the model's logits are not finite; set its precision to bfloat16 or float32")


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
        self.model = model
        self.template = ChatTemplate(processor, image_size, reasoning_tokens)
        self._sees = processor is not self.template.tokenizer
        self._turn = threading.Lock()
        plain = BatchedGenerate(model, self.template)
        self.path: SharedPrefixes | BatchedGenerate = plain
        try:
            fast = SharedPrefixes(model, self.template, memory_bytes, feature_folder)
            tested_decoders = identity.TESTED.get(model.config.model_type, ())
            if model.config.get_text_config().model_type not in tested_decoders:
                check_fit(model, fast, plain, self._sees, exact)
            self.path = fast
        except Exception as error:  # a foreign architecture can fail in any way, and all mean the same here
            log.warning(
                "%s does not fit the fast path (%s: %s). Using batched generate, which is several times slower.",
                type(model).__name__,
                type(error).__name__,
                error,
            )
        self._batch_size = self.path.batch_size
        self._finished = 0

    def under_way(self) -> float:
        """Says how many requests' worth of the present call is done. Any thread may ask, and none waits."""
        if isinstance(self.path, SharedPrefixes):
            return self._finished + self.path.under_way()
        return self._finished

    @torch.inference_mode()
    def complete(self, requests: Sequence[Request]) -> list[Result]:
        results: dict[str, Result] = {}
        distinct = {request.key: request for request in requests}
        if not self._sees:
            blind = Failure("unsupported", "the model takes no images")
            results = {key: blind for key, request in distinct.items() if request.images}
        queue = [request for key, request in distinct.items() if key not in results]
        queue.sort(key=self._order)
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
        """Sorts requests by what makes a batch cheap: like lengths for `generate`, or else like beginnings."""
        if isinstance(self.path, BatchedGenerate):
            return len(request.images), request.max_tokens, sum(len(turn.text) for turn in request.turns)
        return [(turn.role, [image.digest for image in turn.images], turn.text) for turn in request.turns]

    def _attempt(self, batch: list[Request]) -> list[Result] | None:
        """Returns the batch's results, or None when memory ran out and the batch size was halved."""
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
        return _with_shares_of_time(results, time.perf_counter() - began)

    def _sparing_others(self, batch: list[Request]) -> list[Result]:
        """Completes a batch, and halves it until any request that the model rejects fails alone."""
        try:
            return self.path.complete(batch)
        except RejectedInput as error:
            if len(batch) == 1:
                return [Failure("rejected", str(error))]
        middle = len(batch) // 2
        return self._sparing_others(batch[:middle]) + self._sparing_others(batch[middle:])


def _with_shares_of_time(results: list[Result], seconds: float) -> list[Result]:
    """Divides a batch's time among its results, by the work that each took."""
    efforts = [1 + one.usage.prompt_tokens + _GENERATED_TOKEN_COST * one.usage.completion_tokens for one in results]
    unit = seconds / sum(efforts)
    return [
        replace(result, usage=replace(result.usage, seconds=unit * effort))
        for result, effort in zip(results, efforts, strict=True)
    ]
