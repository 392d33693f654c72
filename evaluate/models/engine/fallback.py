"""Batched `generate`, for architectures that the fast path does not fit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from evaluate.models.engine.chat import ChatTemplate, context_overflow
from evaluate.models.engine.drafts import Draft, advance, end_tokens, shared_length
from evaluate.models.protocol import Failure, Reply, Request, Result, Usage


class _FollowDrafts(LogitsProcessor):
    """Lets each row keep its own seed, length and stop strings inside one `generate` call."""

    def __init__(self, drafts: list[Draft], end_token: int) -> None:
        self._drafts = drafts
        self._end_token = end_token

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        live = [row for row, draft in enumerate(self._drafts) if not draft.done]
        advance([self._drafts[row] for row in live], scores[live])
        tokens = [self._end_token if draft.done else draft.tokens[-1] for draft in self._drafts]
        forced = torch.full_like(scores, -torch.inf)
        forced[range(len(tokens)), tokens] = 0
        return forced


class BatchedGenerate:
    batch_size = 16

    def __init__(self, model: Any, template: ChatTemplate) -> None:
        self._model = model
        self._template = template
        self._end_tokens = end_tokens(model, template.tokenizer)
        template.tokenizer.padding_side = "left"
        template.tokenizer.pad_token = template.tokenizer.pad_token or template.tokenizer.eos_token

    def shrink(self) -> None:
        """Does nothing, since this path holds no memory between batches."""

    def inputs(self, requests: Sequence[Request], replies: Sequence[str], ended: bool = False) -> Any:
        """Returns what the model's own processor makes of the requests."""
        texts = [self._template.render(request, reply, ended) for request, reply in zip(requests, replies, strict=True)]
        images = [[self._template.pixels(image) for image in request.images] for request in requests]
        options: dict[str, Any] = {"add_special_tokens": self._template.needs_special_tokens(texts[0]), "padding": True}
        if any(images):  # a tokenizer takes no such argument
            options["images"] = images
        batch = self._template.process(text=texts, **options).to(self._model.device)
        return {
            key: value.to(self._model.dtype) if value.is_floating_point() else value for key, value in batch.items()
        }

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        results: dict[int, Result] = {}
        by_image_count: dict[int, list[int]] = {}  # not every processor takes a mixed batch
        for index, request in enumerate(requests):
            if request.features:
                results[index] = Failure("unsupported", "a model outside the fast path gives no features")
            elif request.continuations:
                results[index] = self._score(request)
            else:
                by_image_count.setdefault(len(request.images), []).append(index)
        for _, indices in sorted(by_image_count.items()):
            replies = self._generate([requests[index] for index in indices])
            results.update(zip(indices, replies, strict=True))
        return [results[index] for index in range(len(requests))]

    def _generate(self, requests: list[Request]) -> list[Result]:
        inputs = self.inputs(requests, [request.start for request in requests])
        steps = max(map(self._template.longest_reply, requests))
        if failure := context_overflow(self._model, inputs["input_ids"].shape[1] + steps):
            if len(requests) == 1:
                return [failure]
            return [self._generate([request])[0] for request in requests]  # so that only the long ones fail
        drafts = [
            Draft(request, ids[mask.bool()].tolist(), self._template, self._end_tokens)
            for request, ids, mask in zip(requests, inputs["input_ids"], inputs["attention_mask"], strict=True)
        ]
        end = min(self._end_tokens)
        self._model.generate(
            **inputs,
            max_new_tokens=steps,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=end,
            pad_token_id=self._template.tokenizer.pad_token_id,
            logits_processor=LogitsProcessorList([_FollowDrafts(drafts, end)]),
        )
        return [draft.reply() for draft in drafts]

    def _score(self, request: Request) -> Result:
        prompt = self.inputs([request], [request.start])["input_ids"][0].tolist()
        scores = []
        used = len(prompt)
        for text in request.continuations:
            inputs = self.inputs([request], [request.start + text])
            tokens = inputs["input_ids"][0]
            if failure := context_overflow(self._model, len(tokens)):
                return failure
            start = shared_length(prompt, tokens.tolist())
            logprobs = self._model(**inputs).logits[0, start - 1 : -1].float().log_softmax(-1)
            scores.append(float(logprobs.gather(1, tokens[start:, None]).sum()))
            used += len(tokens) - start
        return Reply(usage=Usage(used), scores=tuple(scores))
