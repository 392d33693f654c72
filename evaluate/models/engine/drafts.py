"""A reply while it is being generated: how its next token is picked, and when it ends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evaluate.models.protocol import Reply, Request, Usage


class Draft:
    def __init__(self, request: Request, prompt: list[int], tokenizer: Any, end_tokens: frozenset[int]) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.done = False
        self._prompt, self._tokenizer, self._end_tokens = prompt, tokenizer, end_tokens
        self._logprob = 0.0
        self._stopped = False
        self._random = torch.Generator().manual_seed(request.seed) if request.temperature else None

    def _add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self._logprob += logprob
        self._stopped = token in self._end_tokens or (bool(self.request.stop) and self._text() != self._decoded())
        self.done = self._stopped or len(self.tokens) >= self.request.max_tokens

    def _decoded(self) -> str:
        # Some tokenizers drop the space before a first token, so decode after the prompt's last one.
        tail = self._prompt[-1:]
        before, whole = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (tail, tail + [token for token in self.tokens if token not in self._end_tokens])
        )
        text: str = whole.removeprefix(before)
        return text if self.request.start else text.lstrip()

    def _text(self) -> str:
        text = self._decoded()
        return text[: min((text.index(stop) for stop in self.request.stop if stop in text), default=len(text))]

    def reply(self) -> Reply:
        usage = Usage(len(self._prompt), len(self.tokens))
        return Reply(self._text().rstrip(), "stop" if self._stopped else "length", usage, self._logprob)


def advance(drafts: Sequence[Draft], logits: Tensor) -> None:
    """Give each draft its next token. A sampled one draws from its own generator, so its batch does not matter."""
    logprobs = logits.float().log_softmax(-1)
    tokens = logprobs.argmax(-1)
    for row, draft in enumerate(drafts):
        if draft._random is not None:
            weights = (logprobs[row].cpu() / draft.request.temperature).softmax(-1)
            tokens[row] = int(torch.multinomial(weights, 1, generator=draft._random))
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    for draft, token, logprob in zip(drafts, tokens.tolist(), chosen.tolist(), strict=True):
        draft._add(token, logprob)


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return frozenset(token for token in tokens if token is not None)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences start alike with."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
