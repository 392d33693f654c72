"""Plans batches for the fast path, so that requests that start alike run together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaluate.models.engine.chat import ChatTemplate, context_overflow
from evaluate.models.engine.decoder import Decoder, Work
from evaluate.models.engine.drafts import Draft, end_tokens, shared_length
from evaluate.models.engine.prompts import ImageEncoder, Prompter, TokenizedPrompt, mean_of
from evaluate.models.protocol import Failure, Reply, Request, Result, Usage


@dataclass(frozen=True, slots=True)
class _Queued:
    index: int
    request: Request
    prompt: TokenizedPrompt
    continued: list[TokenizedPrompt]
    longest_reply: int

    def slots_after(self, previous: "_Queued | None") -> int:
        """At most how many slots this row needs beyond those of the row before it."""
        own = len(self.prompt.keys) - (shared_length(self.prompt.keys, previous.prompt.keys) if previous else 0)
        if not self.continued:
            return own + self.longest_reply
        return own + sum(len(one.keys) - shared_length(one.keys, self.prompt.keys) for one in self.continued)


class SharedPrefixes:
    batch_size = 256

    def __init__(self, model: Any, template: ChatTemplate, memory_bytes: int, feature_folder: Path | None) -> None:
        self._model, self._template = model, template
        self._end_tokens = end_tokens(model, template.tokenizer)
        self.images = ImageEncoder(model, template, feature_folder)
        self.prompter = Prompter(model, template, self.images)
        self.decoder = Decoder(model, memory_bytes)
        self._feature_bytes = memory_bytes // 4
        self._prepared = 0
        self._work_before = Work()

    def under_way(self) -> float:
        """A request has three stages, which count alike: its images are encoded, its prompt read, its reply written."""
        work, before = self.decoder.work, self._work_before
        stages = self._prepared, work.prompts - before.prompts, work.replies - before.replies
        return sum(min(count, self._prepared) for count in stages) / 3

    def shrink(self) -> None:
        """Start afresh with half the memory, after running out of it."""
        self.decoder.pass_tokens = max(16, self.decoder.pass_tokens // 2)
        self.decoder.capacity = max(min(self.decoder.capacity, 4096), self.decoder.capacity // 2)
        self.decoder.forget()

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        self._work_before = replace(self.decoder.work)
        try:
            return self._complete(requests)
        finally:
            self._prepared = 0

    def _complete(self, requests: Sequence[Request]) -> list[Result]:
        """In parts, since a prompt holds its images' features until it has been computed."""
        results: dict[int, Result] = {}
        photo_features: dict[int, tuple[float, ...]] = {}
        rows, held = [], dict[int, int]()
        for index, request in enumerate(requests):
            self._prepared += 1
            continued = [self.prompter(request, request.start + text) for text in request.continuations]
            prompt = self.prompter(request, request.start)
            row = _Queued(index, request, prompt, continued, self._template.longest_reply(request))
            longest = max((len(one.keys) for one in continued), default=len(prompt.keys) + row.longest_reply)
            if request.features:
                photo_features[index] = mean_of([features for _, features in prompt.features])
            if request.features and not request.continuations:  # the decoder has nothing to do
                results[index] = Reply(usage=Usage(len(prompt.keys)))
            elif failure := context_overflow(self._model, longest) or self._too_large(row):
                results[index] = failure
            else:
                rows.append(row)
                held |= {id(features): features.nbytes for one in (prompt, *continued) for _, features in one.features}
            if sum(held.values()) > self._feature_bytes or index == len(requests) - 1:
                results |= self._run_all(rows)
                rows, held = [], {}
        for index, features in photo_features.items():
            if isinstance(reply := results[index], Reply):
                results[index] = replace(reply, features=features)
        return [results[index] for index in range(len(requests))]

    def _run_all(self, rows: list[_Queued]) -> dict[int, Result]:
        try:
            return {index: result for batch in self._batches(rows) for index, result in self._run(batch).items()}
        except BaseException:
            self.decoder.forget()  # the tree may list slots that were never written
            raise

    def _too_large(self, row: _Queued) -> Failure | None:
        if row.slots_after(None) <= self.decoder.capacity:
            return None
        needs = f"needs {row.slots_after(None)} tokens of key-value memory and there are {self.decoder.capacity}"
        return Failure("memory", f"the request {needs}; raise the model's memory_gb")

    def _batches(self, rows: list[_Queued]) -> Iterator[list[_Queued]]:
        batch: list[_Queued] = []
        used = 0
        for row in sorted(rows, key=lambda row: row.prompt.keys):
            used += row.slots_after(batch[-1] if batch else None)
            if used > self.decoder.capacity:
                yield batch
                batch, used = [], row.slots_after(None)
            batch.append(row)
        if batch:
            yield batch

    def _run(self, batch: list[_Queued]) -> dict[int, Result]:
        # Nothing is predicted from a continuation's last token, so it is not computed.
        needed = ([replace(one, keys=one.keys[:-1]) for one in row.continued] or [row.prompt] for row in batch)
        paths = iter(self.decoder.prefill([prompt for prompts in needed for prompt in prompts]))
        generating: list[tuple[_Queued, list[int]]] = []
        scoring: list[tuple[_Queued, list[list[tuple[int, int]]]]] = []
        for row in batch:
            if row.continued:
                scoring.append((row, [_predicted(one, next(paths), row.prompt) for one in row.continued]))
            else:
                generating.append((row, next(paths)))
        logprobs = self.decoder.logprobs({pair for _, texts in scoring for pairs in texts for pair in pairs})
        results: dict[int, Result] = {}
        for row, texts in scoring:
            scores = tuple(sum(logprobs[pair] for pair in pairs) for pairs in texts)
            results[row.index] = Reply(usage=Usage(row.slots_after(None)), scores=scores)
        drafts = [Draft(row.request, row.prompt.tokens, self._template, self._end_tokens) for row, _ in generating]
        self.decoder.generate(drafts, [row.prompt for row, _ in generating], [path for _, path in generating])
        return results | {row.index: draft.reply() for (row, _), draft in zip(generating, drafts, strict=True)}


def _predicted(continued: TokenizedPrompt, path: list[int], prompt: TokenizedPrompt) -> list[tuple[int, int]]:
    """Each token beyond the prompt, after the slot that predicts it."""
    start = shared_length(continued.keys, prompt.keys)
    return list(zip(path[start - 1 :], continued.tokens[start:], strict=True))
