"""Finds the parts of a reply, whose tags may be missing, unclosed or repeated."""

import re

from optimize.words import words

_ANY_TAG = r"</?[A-Za-z][\w ]*>"
_MARKED = re.compile(r"\b(?:final answer|answer)\**\s*(?:is\b\s*:?|:)[\s*]*([^\n]*)(\n)?", re.IGNORECASE)
_BARE_WORDS = 4


def tagged(reply: str, tag: str, cut_off: bool = False) -> str | None:
    """The last such part that says anything. One that a cut-off reply left open does not count."""
    name = tag.replace("_", "[ _]")
    opened = re.findall(rf"<\s*{name}\s*>(.*?)(?=({_ANY_TAG})|\Z)", reply, re.IGNORECASE | re.DOTALL)
    parts = [text for text, end in opened if end or not cut_off]
    if not opened:
        parts = re.findall(rf"(?:^|>)([^<>\n]*)\s*</\s*{name}\s*>", reply, re.IGNORECASE | re.MULTILINE)
    return next((part.strip() for part in reversed(parts) if words(part)), None)


def final_answer(reply: str, cut_off: bool = False) -> str | None:
    """What stands in answer tags, or after "Answer:", or is all that the reply says."""
    if found := tagged(reply, "answer", cut_off):
        return found
    for text, ended in reversed(_MARKED.findall(reply)):
        if words(answer := re.split(_ANY_TAG, text)[0].strip(' *"')) and (ended or not cut_off):
            return answer
    bare = not cut_off and 0 < len(words(reply)) <= _BARE_WORDS and not re.search(rf"{_ANY_TAG}|:\s*$", reply)
    return reply.strip() if bare else None


def reward(reply: str) -> float | None:
    """A rating from 0 to 1: in its tags, after its name, or as the whole reply."""
    number = r"(\d*\.?\d+)"
    found = re.search(number, tagged(reply, "reward") or "") or re.search(
        rf"(?:[Rr]eward\W+|\A\s*(?=[\d.\s]+\Z)){number}", reply
    )
    return float(found[1]) if found and float(found[1]) <= 1 else None


def without_tags(reply: str) -> str:
    return re.sub(_ANY_TAG, " ", re.sub(r"<(reward|count)>[^<]*", "", reply))


def last_sentence(reply: str) -> str:
    sentences = [one for one in re.split(r"(?<=\w\w[.!?])\s+|\n", without_tags(reply)) if words(one)]
    return sentences[-1].strip() if sentences else ""


def inert(text: str) -> str:
    """A user's text, changed so that a model's echo of it cannot pass for one of the reply's own tags."""
    return re.sub(r"<(?=\s*/?\s*(answer|reward|clear))", "<\u200b", text, flags=re.IGNORECASE)
