"""Plans batches for the fast path, so that requests that start alike run together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaluate.models.engine.chat import ChatTemplate, context_overflow
from evaluate.models.engine.decoder import Decoder, Prediction, Work
from evaluate.models.engine.drafts import Draft, end_tokens, shared_length
from evaluate.models.engine.images import ImageEncoder, mean_of
from evaluate.models.engine.prompts import Prompter, TokenizedPrompt
from evaluate.models.protocol import Failure, Reply, Request, Result, Usage

_FEWEST_PASS_TOKENS = 16
_FEWEST_SLOTS = 4096
"""The pool does not shrink below this, so that a prompt with a few images still fits."""


@dataclass(frozen=True, slots=True)
class _Queued:
    """A request with its tokens, waiting for the decoder."""

    index: int
    request: Request
    prompt: TokenizedPrompt
    continued: list[TokenizedPrompt]
    """The prompt with each of the request's continuations after it."""
    longest_reply: int

    def longest_sequence(self) -> int:
        if self.continued:
            return max(len(one.keys) for one in self.continued)
        return len(self.prompt.keys) + self.longest_reply

    def slots_after(self, previous: "_Queued | None") -> int:
        """Says at most how many slots this row needs beyond those of the row before it."""
        shared = shared_length(self.prompt.keys, previous.prompt.keys) if previous else 0
        own = len(self.prompt.keys) - shared
        if not self.continued:
            return own + self.longest_reply
        return own + sum(len(one.keys) - shared_length(one.keys, self.prompt.keys) for one in self.continued)

    def to_compute(self) -> list[TokenizedPrompt]:
        """Lists what the decoder must read. Nothing is predicted from a continuation's last token, so it is cut."""
        if not self.continued:
            return [self.prompt]
        return [replace(one, keys=one.keys[:-1]) for one in self.continued]

    def feature_sizes(self) -> dict[int, int]:
        """Gives the bytes of each image's features by the tensor's id, so that a shared one can count once."""
        prompts = [self.prompt, *self.continued]
        return {id(image.features): image.features.nbytes for prompt in prompts for image in prompt.images}


_Paths = dict[int, list[list[int]]]
"""By a row's index, the slots of each prompt that was computed for it."""


class SharedPrefixes:
    """The fast path, on which no image and no shared prefix is computed twice."""

    batch_size = 256

    def __init__(self, model: Any, template: ChatTemplate, memory_bytes: int, feature_folder: Path | None) -> None:
        self._model = model
        self._template = template
        self._end_tokens = end_tokens(model, template.tokenizer)
        self.images = ImageEncoder(model, template, feature_folder)
        self.prompter = Prompter(model, template, self.images)
        self.decoder = Decoder(model, memory_bytes)
        self._feature_bytes = memory_bytes // 4
        self._prepared = 0
        self._work_before = Work()

    def under_way(self) -> float:
        """A request has three stages, which count alike: its images are encoded, its prompt read, its reply written."""
        read = self.decoder.work.prompts - self._work_before.prompts
        written = self.decoder.work.replies - self._work_before.replies
        stages = [self._prepared, read, written]
        return sum(min(count, self._prepared) for count in stages) / len(stages)

    def shrink(self) -> None:
        """Start afresh with half the memory, after running out of it."""
        self.decoder.pass_tokens = max(_FEWEST_PASS_TOKENS, self.decoder.pass_tokens // 2)
        if self.decoder.capacity > _FEWEST_SLOTS:
            self.decoder.capacity = max(_FEWEST_SLOTS, self.decoder.capacity // 2)
        self.decoder.forget()

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        self._work_before = replace(self.decoder.work)
        try:
            return self._complete(requests)
        finally:
            self._prepared = 0

    def _complete(self, requests: Sequence[Request]) -> list[Result]:
        """Works through the requests in parts, since a prompt holds its images' features until it is computed."""
        results: dict[int, Result] = {}
        photo_features: dict[int, tuple[float, ...]] = {}
        waiting: list[_Queued] = []
        held_bytes: dict[int, int] = {}
        for index, request in enumerate(requests):
            row = self._prepare(index, request)
            if request.features:
                photo_features[index] = mean_of([image.features for image in row.prompt.images])
            if result := self._result_without_decoder(row):
                results[index] = result
            else:
                waiting.append(row)
                held_bytes |= row.feature_sizes()
            if sum(held_bytes.values()) > self._feature_bytes:
                results |= self._run_all(waiting)
                waiting = []
                held_bytes = {}
        results |= self._run_all(waiting)
        for index, features in photo_features.items():
            reply = results[index]
            if isinstance(reply, Reply):
                results[index] = replace(reply, features=features)
        return [results[index] for index in range(len(requests))]

    def _prepare(self, index: int, request: Request) -> _Queued:
        self._prepared += 1
        continued = [self.prompter(request, request.start + text) for text in request.continuations]
        prompt = self.prompter(request, request.start)
        return _Queued(index, request, prompt, continued, self._template.longest_reply(request))

    def _result_without_decoder(self, row: _Queued) -> Result | None:
        """Answers a request that only wants features, and fails one that is too long. Any other gives None."""
        if row.request.features and not row.request.continuations:
            return Reply(usage=Usage(len(row.prompt.keys)))
        return context_overflow(self._model, row.longest_sequence()) or self._too_large(row)

    def _run_all(self, rows: list[_Queued]) -> dict[int, Result]:
        results: dict[int, Result] = {}
        try:
            for batch in self._batches(rows):
                results |= self._run(batch)
        except BaseException:
            self.decoder.forget()  # the tree may list slots that were never written
            raise
        return results

    def _too_large(self, row: _Queued) -> Failure | None:
        if row.slots_after(None) <= self.decoder.capacity:
            return None
        needs = f"needs {row.slots_after(None)} tokens of key-value memory and there are {self.decoder.capacity}"
        return Failure("memory", f"the request {needs}; raise the model's memory_gb")

    def _batches(self, rows: list[_Queued]) -> Iterator[list[_Queued]]:
        """Yields batches that fit the pool, sorted so that neighbours share the longest prefixes."""
        batch: list[_Queued] = []
        used = 0
        for row in sorted(rows, key=lambda row: row.prompt.keys):
            used += row.slots_after(batch[-1] if batch else None)
            if used > self.decoder.capacity:
                yield batch
                batch = []
                used = row.slots_after(None)
            batch.append(row)
        if batch:
            yield batch

    def _run(self, batch: list[_Queued]) -> dict[int, Result]:
        paths = self._prefill(batch)
        scored = self._score([row for row in batch if row.continued], paths)
        generated = self._generate([row for row in batch if not row.continued], paths)
        return scored | generated

    def _prefill(self, batch: list[_Queued]) -> _Paths:
        needed = {row.index: row.to_compute() for row in batch}
        paths = iter(self.decoder.prefill([prompt for prompts in needed.values() for prompt in prompts]))
        return {index: [next(paths) for _ in prompts] for index, prompts in needed.items()}

    def _score(self, rows: list[_Queued], paths: _Paths) -> dict[int, Result]:
        """Gives each continuation the sum of its tokens' log-probabilities."""
        continuations = {row.index: _predictions(row, paths[row.index]) for row in rows}
        wanted = {one for of_row in continuations.values() for continuation in of_row for one in continuation}
        logprobs = self.decoder.logprobs(wanted)
        results: dict[int, Result] = {}
        for row in rows:
            scores = tuple(sum(logprobs[one] for one in continuation) for continuation in continuations[row.index])
            results[row.index] = Reply(usage=Usage(row.slots_after(None)), scores=scores)
        return results

    def _generate(self, rows: list[_Queued], paths: _Paths) -> dict[int, Result]:
        drafts = [Draft(row.request, row.prompt.tokens, self._template, self._end_tokens) for row in rows]
        self.decoder.generate(drafts, [row.prompt for row in rows], [paths[row.index][0] for row in rows])
        return {row.index: draft.reply() for row, draft in zip(rows, drafts, strict=True)}


def _predictions(row: _Queued, paths: list[list[int]]) -> list[list[Prediction]]:
    """Lists, for each of the row's continuations, its tokens beyond the prompt with the slots that predict them."""
    continuations = []
    for continued, path in zip(row.continued, paths, strict=True):
        start = shared_length(continued.keys, row.prompt.keys)
        pairs = zip(path[start - 1 :], continued.tokens[start:], strict=True)
        continuations.append([Prediction(slot, token) for slot, token in pairs])
    return continuations
