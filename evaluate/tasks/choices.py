"""Poses choices and yes-or-no questions, and reads which answer a reply means."""

import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from evaluate.models.lockstep import CallFailed, call
from evaluate.models.protocol import Failure, Model, Request, Turn

_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()
_FILLERS = frozenset("a an the is are that".split())
_HEDGE = re.compile(r"\b(neither|both|none|either)\b", re.IGNORECASE)
_A_OR_I_AS_A_WORD = re.compile(r"\b[AI] (?!or\b|and\b|is\b)(?=[a-z])")
_VERDICT = re.compile(r"\b(?:answer|choice|choose|pick|select)\b(?:\s+(?:is|would be))?\W*?(?=[(\w])", re.IGNORECASE)


def lettered(options: Sequence[str]) -> str:
    return "Choices:\n" + "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def options_in(instruction: str) -> list[str]:
    """Returns the options that a question lists on lines of their own, from A on. There are at least two, or none."""
    found = re.findall(r"(?m)^\(?([A-Z])[.):] +(.+)$", instruction)
    letters = "".join(letter for letter, _ in found)
    if len(found) < 2 or not LETTERS.startswith(letters):
        return []
    return [text.strip() for _, text in found]


def chosen(reply: str, options: Sequence[str]) -> int | None:
    """Returns the index of the one option that the reply names, or None if it names none or several."""
    verdicts = [reply[found.end() :].split("\n")[0] for found in _VERDICT.finditer(reply)]
    for text in [*reversed(verdicts), reply]:
        if named := _named(text.strip(), options):
            return named.pop() if len(named) == 1 else None
    return None


def _named(text: str, options: Sequence[str]) -> set[int]:
    """Returns the indexes of the options that the text names: by letter, or else by their words, or by an ordinal."""
    rest = _without_options(text, options)
    opens_with_a_letter = re.match(r"\W*[A-Z][.):]", rest)
    if _HEDGE.search(rest) and not opens_with_a_letter:
        return set(range(len(options)))
    return _by_letter(rest, len(options)) or _by_words(text, options) or _by_ordinal(rest, len(options))


def _without_options(text: str, options: Sequence[str]) -> str:
    """A letter or an ordinal inside an option's own words is no choice."""
    for option in options:
        if len(option) > 2:  # a shorter one may be a letter itself
            text = re.sub(re.escape(option.rstrip(".")), " ", text, flags=re.IGNORECASE)
    return text


def _by_letter(text: str, option_count: int) -> set[int]:
    """A small letter counts only where it is the whole text, or stands in brackets."""
    letters = re.findall(r"(?<![\w'])([A-Z])(?![\w'])", _A_OR_I_AS_A_WORD.sub("", text))
    for alone, in_brackets in re.findall(r"^\W*([a-z])\W*$|\(([a-z])\)", text):
        letters.append((alone or in_brackets).upper())
    return {LETTERS.index(letter) for letter in letters} & set(range(option_count))


def _by_words(text: str, options: Sequence[str]) -> set[int]:
    """An option that is only a part of the longest one quoted does not count, as "red" in "dark red"."""
    padded = f" {_plain(text)} "
    quoted = {index: words for index, words in enumerate(map(_plain, options)) if words and f" {words} " in padded}
    longest = max(quoted.values(), key=len, default="")
    return {index for index, words in quoted.items() if words == longest or words not in longest}


def _by_ordinal(text: str, option_count: int) -> set[int]:
    words = _plain(text).split()
    return {index for index, ordinal in enumerate(_ORDINALS[:option_count]) if ordinal in words}


def _plain(text: str) -> str:
    """Drops the words that a reply leaves out or changes when it repeats an option."""
    return " ".join(word for word in re.findall(r"\w+", text.lower()) if word not in _FILLERS)


def affirmed(reply: str) -> bool | None:
    """Returns True if the reply opens with yes, False if it opens with no, and otherwise None."""
    found = re.match(r"\W*(?:answer\W*)?(yes|no)\b", reply.lower())
    return found[1] == "yes" if found else None


async def holds(judge: Model, turn: Turn) -> bool:
    """Asks the judge a yes-or-no question. If it says neither, the row fails, which is not the student's fault."""
    if judge.info().abilities.continuations:
        yes, no = (await call(judge, Request((turn,), continuations=("Yes", "No")))).scores
        return yes > no
    reply = await call(judge, Request((turn,), max_tokens=8))
    verdict = affirmed(reply.text)
    if verdict is None:
        raise CallFailed(Failure("malformed", f"the judge said {reply.text!r} instead of yes or no"))
    return verdict
