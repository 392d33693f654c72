"""Poses choices and yes-or-no questions, and reads which answer a reply means."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from evaluate.models.lockstep import CallFailed, call
from evaluate.models.protocol import Failure, Model, Request, Turn

_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()
_FILLERS = frozenset("a an the is are that".split())
_VERDICT = re.compile(r"\b(?:answer|choice|choose|pick|select)\b(?:\s+(?:is|would be))?\W*?(?=[(\w])", re.IGNORECASE)


def lettered(options: Sequence[str]) -> str:
    return "Choices:\n" + "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def options_in(instruction: str) -> list[str]:
    """Those that a question lists on lines of their own, from A on."""
    found = re.findall(r"(?m)^\(?([A-Z])[.):] +(.+)$", instruction)
    is_in_order = "".join(letter for letter, _ in found) == LETTERS[: max(2, len(found))]
    return [text.strip() for _, text in found] if is_in_order else []


def chosen(reply: str, options: Sequence[str]) -> int | None:
    """The index of the one option that the reply names, or None if it names none or several."""
    verdicts = [reply[found.end() :].split("\n")[0] for found in _VERDICT.finditer(reply)]
    for text in [*reversed(verdicts), reply]:
        if named := _named(text.strip(), options):
            return named.pop() if len(named) == 1 else None
    return None


def _named(text: str, options: Sequence[str]) -> set[int]:
    plain, rest = f" {_plain(text)} ", text
    quoted = {index for index, option in enumerate(options) if _plain(option) and f" {_plain(option)} " in plain}
    longest = max((_plain(options[index]) for index in quoted), key=len, default="")
    quoted -= {index for index in quoted if _plain(options[index]) in longest and _plain(options[index]) != longest}
    for option in options:  # a letter or an ordinal inside an option's own words is no choice
        rest = re.sub(re.escape(option.rstrip(".")), " ", rest, flags=re.IGNORECASE) if len(option) > 2 else rest
    if re.search(r"\b(neither|both|none|either)\b", rest, re.IGNORECASE) and not re.match(r"\W*[A-Z][.):]", rest):
        return set(range(len(options)))
    letters = re.findall(r"(?<![\w'])([A-Z])(?![\w'])", re.sub(r"\b[AI] (?!or\b|and\b|is\b)(?=[a-z])", "", rest))
    letters += ["".join(found).upper() for found in re.findall(r"^\W*([a-z])\W*$|\(([a-z])\)", rest)]
    by_letter = {LETTERS.index(letter) for letter in letters} & set(range(len(options)))
    words = _plain(rest).split()
    return by_letter or quoted or {index for index, word in enumerate(_ORDINALS[: len(options)]) if word in words}


def _plain(text: str) -> str:
    """Without the words that a reply drops or changes when it repeats an option."""
    return " ".join(word for word in re.findall(r"\w+", text.lower()) if word not in _FILLERS)


def affirmed(reply: str) -> bool | None:
    """Whether the reply opens with yes or with no."""
    found = re.match(r"\W*(?:answer\W*)?(yes|no)\b", reply.lower())
    return found[1] == "yes" if found else None


async def holds(judge: Model, turn: Turn) -> bool:
    """A judge that says neither fails the row, which is not the student's fault."""
    if judge.info().abilities.continuations:
        yes, no = (await call(judge, Request((turn,), continuations=("Yes", "No")))).scores
        return yes > no
    reply = await call(judge, Request((turn,), max_tokens=8))
    if (verdict := affirmed(reply.text)) is None:
        raise CallFailed(Failure("malformed", f"the judge said {reply.text!r} instead of yes or no"))
    return verdict
