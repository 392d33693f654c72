"""Tells a reply's answer from the thoughts and control tokens that a server has left in it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_TAG = "(?:seed:)?(?:think|thinking|thought|reasoning)"
_OPENS = rf"<{_TAG}>|\[THINK\]|◁think▷|<\|channel>thought|<\|channel\|>analysis"
_CLOSES = rf"</{_TAG}>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>"
_END_OF_TURN = re.compile(
    r"(?:<\|(?:im_end|endoftext|end_of_text|eot_id|end|return|user)\|>|<\uff5cend\u2581of\u2581sentence\uff5c>"
    r"|<end_of_(?:turn|utterance)>|<turn\|>|<eos>)(?![ ,.:;)\]\"'`])"
)
"""Before a space or a mark, the reply only mentions the token."""
_BOX = re.compile(r"<\|(?:begin|end)_of_box\|>")


@dataclass(frozen=True, slots=True)
class Content:
    answer: str
    thoughts: str
    ended: bool
    """Whether the model ended its turn, and the server let it write on."""


def without_thoughts(text: str) -> tuple[str, str]:
    """The thoughts, and the rest. They open a reply, or its chat template has opened them; other tags are text."""
    opening, closing = re.search(_OPENS, text), re.search(_CLOSES, text)
    if opening and not text[: opening.start()].strip():
        return (text[opening.end() : closing.start()], text[closing.end() :]) if closing else (text, "")
    if closing and not (opening and opening.start() < closing.start()) and not text.lstrip().startswith(("{", "```")):
        return text[: closing.start()], text[closing.end() :]
    return "", text


def separated(text: str) -> Content:
    thoughts, answer = without_thoughts(text)
    answer, *past_the_end = _END_OF_TURN.split(answer)
    if "<s>" not in answer:
        answer = re.sub(r"</s>\s*\Z", "", answer)
    return Content(_BOX.sub("", answer), thoughts.strip(), ended=bool(past_the_end))


def answer_logprob(tokens: Sequence[tuple[str, float]], content: Content, stops: Sequence[str]) -> float | None:
    """The sum over the tokens of the answer, with the one that ends it. None if they cannot be told from thoughts.

    `tokens` are pairs of a text and a log-probability. Most servers list the thoughts' tokens too, even where they
    give the thoughts in a field of their own.
    """
    written, answer = "".join(text for text, _ in tokens), content.answer.strip()
    first = max((closing.end() for closing in re.finditer(_CLOSES, written) if content.thoughts), default=0)
    if first:
        first = len(written) - len(written[first:].lstrip())
    elif content.thoughts and written.strip() != answer:
        if answer in written:  # the closing tag is a special token, listed without its text
            first = written.rindex(answer)
        elif content.thoughts[:20] in written:
            return None
    opening = len(written) - len(written[first:].lstrip())
    endings = [written.index(stop, opening) for stop in stops if stop in written[opening:]]
    if end_of_turn := _END_OF_TURN.search(written, opening):
        endings.append(end_of_turn.start())
    last, position, total = min(endings, default=len(written)), 0, 0.0
    for text, logprob in tokens:
        is_thought = first > 0 and position + len(text) <= first
        if not is_thought and position <= last:
            total += logprob
        position += len(text)
    return total
