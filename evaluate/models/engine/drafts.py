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
    """A reply that grows token by token.

    Thoughts count as usage alone. The text, the log-probability and the request's limits are the answer's.
    """

    def __init__(self, request: Request, prompt: list[int], template: ChatTemplate, end_tokens: frozenset[int]) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.done = False
        self.random = torch.Generator().manual_seed(request.seed) if request.temperature else None
        self._prompt = prompt
        self._tokenizer = template.tokenizer
        self._end_tokens = end_tokens
        self._thoughts = template.thoughts
        self._longest = template.longest_reply(request)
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
        answer_length = len(self.tokens) - self._answer_start
        if answer_length:
            self._stopped = token in self._end_tokens or self._has_reached_a_stop()
        self.done = self._stopped or answer_length >= self.request.max_tokens or len(self.tokens) >= self._longest

    def reply(self) -> Reply:
        self._skip_unopened_thoughts()
        text = self._text().rstrip()
        logprobs = self._logprobs[self._answer_start :]
        fields = {}
        if json_object(text):
            pieces = [self._verbatim([token]) for token in self.tokens[self._answer_start :]]
            fields = field_logprobs(list(zip(pieces, logprobs, strict=True)))
        return Reply(
            text=text,
            finish="stop" if self._stopped else "length",
            usage=Usage(prompt_tokens=len(self._prompt), completion_tokens=len(self.tokens)),
            logprob=sum(logprobs, 0.0),
            field_logprobs=fields,
        )

    def _skip_unopened_thoughts(self) -> None:
        """Moves the answer's start past each closing mark. A model can also close thoughts that nothing opened."""
        closing = self._thoughts.closing
        while closing in self._verbatim(self.tokens[self._answer_start :]):
            end = self._answer_start
            while closing not in self._verbatim(self.tokens[self._answer_start : end]):
                end += 1
            self._answer_start = end

    def _has_reached_a_stop(self) -> bool:
        return bool(self.request.stop) and self._text() != self._decoded()

    def _follow_thoughts(self) -> None:
        """Moves to the next phase if the newest token begins it, and keeps the answer's start behind any thoughts."""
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
        """Returns the whole answer as text."""
        # Some tokenizers drop the space before a first token, so decode after the prompt's last one.
        tail = self._prompt[-1:]
        answer = [token for token in self.tokens[self._answer_start :] if token not in self._end_tokens]
        text = self._plain(tail + answer).removeprefix(self._plain(tail))
        return text if self.request.start else text.lstrip()

    def _plain(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _text(self) -> str:
        """Returns the answer up to its first stop string."""
        text = self._decoded()
        stops = [text.index(stop) for stop in self.request.stop if stop in text]
        return text[: min(stops, default=len(text))]


def advance(drafts: Sequence[Draft], logits: Tensor) -> None:
    """Give each draft its next token. A sampled one draws from its own generator, so its batch does not matter."""
    logprobs = logits.float().log_softmax(-1)
    tokens = logprobs.argmax(-1)
    for row, draft in enumerate(drafts):
        if draft.random is not None:
            own = logprobs[row].cpu().nan_to_num(neginf=-torch.inf)  # NaN would raise, and fail the whole batch
            weights = (own / draft.request.temperature).softmax(-1)
            tokens[row] = int(torch.multinomial(weights, 1, generator=draft.random))
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    for draft, token, logprob in zip(drafts, tokens.tolist(), chosen.tolist(), strict=True):
        draft.add(token, logprob)


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    configured = model.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return frozenset(token for token in (tokenizer.eos_token_id, *configured) if token is not None)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Counts the tokens that two sequences start alike with."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def guesses(prompt: Sequence[int], reply: Sequence[int], closing: int | None, most: int) -> list[tuple[int, ...]]:
    """Guesses at most `most` ways for the reply to go on. Each is a single token, or extends an earlier guess by one.

    A rewrite mostly copies its prompt. A short answer mostly ends as the last one did, with the token `closing`.
    """
    found: list[tuple[int, ...]] = []
    if closing is not None and closing != reply[-1]:
        found.append((closing,))
    copied = _after_longest_match(prompt, reply)
    found += [copied[:length] for length in range(1, len(copied) + 1)]
    return list(dict.fromkeys(found))[:most]


def _after_longest_match(prompt: Sequence[int], reply: Sequence[int]) -> tuple[int, ...]:
    """Finds the reply's last tokens where the prompt last has them, and returns what follows there."""
    for length, count in _COPIED.items():
        ending = list(reply[-length:])
        if len(ending) < length:
            continue
        for end in range(len(prompt) - 1, length - 1, -1):
            if prompt[end - 1] == ending[-1] and list(prompt[end - length : end]) == ending:
                return tuple(prompt[end : end + count])
    return ()
