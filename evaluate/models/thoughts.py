"""Tells a hosted model's answer from the thoughts before it, and from what it writes after the end of its turn."""

import re
from collections.abc import Sequence

_TAG = "(?:seed:)?(?:think|thinking|thought|reasoning)"
_OPENS = rf"<{_TAG}>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis"
_CLOSES = rf"</{_TAG}>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>"
END_OF_TURN = re.compile(
    r"(?:<\|(?:im_end|endoftext|end_of_text|eot_id|end|return|user)\|>|<\uff5cend\u2581of\u2581sentence\uff5c>"
    r"|<end_of_(?:turn|utterance)>|<turn\|>|<eos>)(?![ ,.:;)\]\"'`])"
)
"""Before a space or a mark, the reply only mentions the token."""
_TELLING_CHARACTERS = 20
"""So much of the thoughts' beginning shows that they are among the tokens."""


def without_thoughts(text: str) -> tuple[str, str]:
    """Splits a reply into its thoughts and the rest. Only thoughts at its start count: later tags are text."""
    opening = re.search(_OPENS, text)
    closing = re.search(_CLOSES, text)
    if opening and not text[: opening.start()].strip():
        return (text[opening.end() : closing.start()], text[closing.end() :]) if closing else (text, "")
    is_opened_by_template = closing and not (opening and opening.start() < closing.start())
    if closing and is_opened_by_template and not text.lstrip().startswith(("{", "```")):
        return text[: closing.start()], text[closing.end() :]
    return "", text


def answer_logprob(
    tokens: Sequence[tuple[str, float]], thoughts: str, answer: str, stops: Sequence[str]
) -> float | None:
    """Sums the log-probabilities of the answer's tokens and of the one that ends it.

    `tokens` are pairs of a text and a log-probability. Most servers list the thoughts' tokens too, even where they
    give the thoughts in a field of their own. The result is None if the answer's tokens cannot be told from those.
    """
    written = "".join(text for text, _ in tokens)
    start = _answer_start(written, thoughts, answer)
    if start is None:
        return None
    end = _answer_end(written, start, stops)
    position = 0
    total = 0.0
    for text, logprob in tokens:
        is_thought = start > 0 and position + len(text) <= start
        if not is_thought and position <= end:
            total += logprob
        position += len(text)
    return total


def _answer_start(written: str, thoughts: str, answer: str) -> int | None:
    """Finds where the answer begins in the text of all the tokens. None means that thoughts hide the place."""
    if not thoughts:
        return 0
    if closings := list(re.finditer(_CLOSES, written)):
        return _after_white_space(written, closings[-1].end())
    if written.strip() == answer:
        return 0
    if answer in written:  # the closing tag is a special token, listed without its text
        return written.rindex(answer)
    if thoughts[:_TELLING_CHARACTERS] in written:
        return None
    return 0


def _answer_end(written: str, start: int, stops: Sequence[str]) -> int:
    """Finds the first stop string or end of the turn within the answer, or else the end of the text."""
    first_word = _after_white_space(written, start)
    endings = [written.index(stop, first_word) for stop in stops if stop in written[first_word:]]
    if end_of_turn := END_OF_TURN.search(written, first_word):
        endings.append(end_of_turn.start())
    return min(endings, default=len(written))


def _after_white_space(text: str, position: int) -> int:
    return len(text) - len(text[position:].lstrip())
