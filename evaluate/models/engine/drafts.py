"""A reply while it is being generated: how its next token is picked or guessed, and when it ends."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from evaluate.models.engine.chat import ChatTemplate
from evaluate.models.protocol import Reply, Request, Usage
from evaluate.replies import field_logprobs, json_object

_MARK_TOKENS = 16
"""No mark around thoughts takes more, with the white space beside it."""
_COPIED = {3: 6, 2: 4, 1: 2}
"""For a match of so many tokens, how many of those after it are guessed. A longer match is likelier to go on."""


class Draft:
    """Thoughts count as usage alone. The text, the log-probability and the request's limits are the answer's."""

    def __init__(self, request: Request, prompt: list[int], template: ChatTemplate, end_tokens: frozenset[int]) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.done = False
        self.random = torch.Generator().manual_seed(request.seed) if request.temperature else None
        self._prompt, self._tokenizer, self._end_tokens = prompt, template.tokenizer, end_tokens
        self._thoughts, self._longest = template.thoughts, template.longest_reply(request)
        self._logprobs: list[float] = []
        self._stopped = False
        self._answer_start = 0
        self._forced: list[int] = []
        self._phase: Literal["undecided", "thinking", "after thoughts", "answering"] = "undecided"
        if request.start:
            self._phase = "answering"
        elif self._thoughts.budget and self._thoughts.are_open(self._verbatim(prompt[-_MARK_TOKENS:])):
            self._phase = "thinking"

    @property
    def room(self) -> int:
        """How many more tokens it may get."""
        return self._longest - len(self.tokens)

    def add(self, token: int, logprob: float) -> None:
        """Take the model's next token, unless it is time to end its thoughts so that it answers."""
        must_answer = len(self.tokens) >= self._thoughts.budget or token in self._end_tokens
        if self._phase == "thinking" and must_answer and not self._forced:
            self._forced = list(self._thoughts.ending)
        if self._forced:
            token = self._forced.pop(0)
        self.tokens.append(token)
        self._logprobs.append(logprob)
        self._follow_thoughts()
        if answer := self.tokens[self._answer_start :]:
            self._stopped = token in self._end_tokens or (bool(self.request.stop) and self._text() != self._decoded())
        self.done = self._stopped or len(answer) >= self.request.max_tokens or len(self.tokens) >= self._longest

    def reply(self) -> Reply:
        # A model can also close thoughts that nothing opened.
        while self._thoughts.closing in self._verbatim(self.tokens[self._answer_start :]):
            self._answer_start = next(
                end
                for end in range(self._answer_start, len(self.tokens) + 1)
                if self._thoughts.closing in self._verbatim(self.tokens[self._answer_start : end])
            )
        usage = Usage(len(self._prompt), len(self.tokens))
        text, logprobs, fields = self._text().rstrip(), self._logprobs[self._answer_start :], {}
        if json_object(text):
            pieces = [self._verbatim([token]) for token in self.tokens[self._answer_start :]]
            fields = field_logprobs(list(zip(pieces, logprobs, strict=True)))
        return Reply(text, "stop" if self._stopped else "length", usage, sum(logprobs, 0.0), field_logprobs=fields)

    def _follow_thoughts(self) -> None:
        if self._phase == "undecided":
            beginning = self._verbatim(self.tokens).lstrip()
            if beginning.startswith(self._thoughts.opening):
                self._phase = "thinking"
            elif not self._thoughts.opening.startswith(beginning):
                self._phase = "answering"
        elif self._phase == "thinking":
            if self._thoughts.closing in self._verbatim(self.tokens[-_MARK_TOKENS:]):
                self._phase = "after thoughts"
        elif self._phase == "after thoughts" and self._verbatim(self.tokens[-1:]).strip():
            self._phase = "answering"
        if self._phase in ("thinking", "after thoughts"):
            self._answer_start = len(self.tokens)

    def _verbatim(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _decoded(self) -> str:
        # Some tokenizers drop the space before a first token, so decode after the prompt's last one.
        tail = self._prompt[-1:]
        answer = [token for token in self.tokens[self._answer_start :] if token not in self._end_tokens]
        before, whole = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (tail, tail + answer)
        )
        text: str = whole.removeprefix(before)
        return text if self.request.start else text.lstrip()

    def _text(self) -> str:
        text = self._decoded()
        return text[: min((text.index(stop) for stop in self.request.stop if stop in text), default=len(text))]


def advance(drafts: Sequence[Draft], logits: Tensor) -> None:
    """Give each draft its next token. A sampled one draws from its own generator, so its batch does not matter."""
    logprobs = logits.float().log_softmax(-1)
    tokens = logprobs.argmax(-1)
    for row, draft in enumerate(drafts):
        if draft.random is not None:
            weights = (logprobs[row].cpu().nan_to_num(neginf=-torch.inf) / draft.request.temperature).softmax(-1)
            tokens[row] = int(torch.multinomial(weights, 1, generator=draft.random))
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    for draft, token, logprob in zip(drafts, tokens.tolist(), chosen.tolist(), strict=True):
        draft.add(token, logprob)


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return frozenset(token for token in tokens if token is not None)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences start alike with."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def guesses(prompt: Sequence[int], reply: Sequence[int], closing: int | None, most: int) -> list[tuple[int, ...]]:
    """At most `most` ways for the reply to go on. Each is one token longer than an earlier one, or is a single token.

    A rewrite mostly copies its prompt. A short answer mostly ends as the last one did, with the token `closing`.
    """
    found: list[tuple[int, ...]] = []
    if closing is not None and closing != reply[-1]:
        found.append((closing,))
    copied = _after_longest_match(prompt, reply)
    found += [copied[:length] for length in range(1, len(copied) + 1)]
    return list(dict.fromkeys(found))[:most]


def _after_longest_match(prompt: Sequence[int], reply: Sequence[int]) -> tuple[int, ...]:
    """What follows the reply's last tokens, where the prompt last has them."""
    for length, count in _COPIED.items():
        ending = list(reply[-length:])
        if len(ending) < length:
            continue
        for end in range(len(prompt) - 1, length - 1, -1):
            if prompt[end - 1] == ending[-1] and list(prompt[end - length : end]) == ending:
                return tuple(prompt[end : end + count])
    return ()
