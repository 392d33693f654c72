"""Whether a reply in an English sentence gives a short reference as its answer: "The mug is red." gives "red".

It errs towards no. A sentence that denies, wavers or names a rival gives nothing.
"""

import re
from collections.abc import Sequence

COLOURS = frozenset(
    "beige black blue brown gold gray green grey orange pink purple red silver tan white yellow".split()
)
_BEING = frozenset("is are was were be it's that's there's they're looks appears".split())
_VERBS = _BEING | frozenset("has have shows show see says reads wears holds contains".split())
_PLACES = frozenset("in on at of to under inside for from by with".split())
_BEFORE = _VERBS | _PLACES | {"his", "her", "its", "their", "some", "called"}
_AFTER = _VERBS | (_PLACES - {"of"}) | {"that", "which", "here", "visible"}
_DOUBTS = re.compile(r"\b(not|no|never|neither|nor|without|or|either|maybe|perhaps|might|could|but|than|cannot)\b|n't")
_BESIDE = re.compile(r"\b(next to|near|beside|behind|front of|close to)$")


def gives(words: Sequence[str], reference: Sequence[str]) -> bool:
    """`words` are those of the reply's first sentence, without articles, and with "and" for each comma."""
    if tuple(reference) in (("yes",), ("no",)):
        goes_on = list(words[1:3])
        is_verdict = not goes_on or goes_on[0] in ("and", "it", "there", "they", "he", "she", "this", "i", *_BEING)
        return (
            tuple(words[:1]) == tuple(reference) and is_verdict and not {"yes", "no"} & set(goes_on[1:]) - {*reference}
        )
    places = [at for at in range(len(words)) if tuple(words[at : at + len(reference)]) == tuple(reference)]
    return any(_is_stated(list(words[:at]), reference, list(words[at + len(reference) :])) for at in places)


def _is_stated(before: list[str], reference: Sequence[str], after: list[str]) -> bool:
    rest, kind = [*before, *after], _kind(reference[0]) if len(reference) == 1 else ""
    if kind == "number" and not before and len(after) == 1:
        return len(after[0]) > 3 and after[0].endswith("s") and not _kind(after[0].removesuffix("s"))  # "2 dogs"
    if not _VERBS & {*rest} or _DOUBTS.search(" ".join(rest)) or _BESIDE.search(" ".join(before)):
        return False
    follows_a_verb = not before or before[-1] in _BEFORE or before[-1].endswith("ing")
    if kind and any(_kind(word) == kind for word in rest):  # "The mug on the white table is red."
        return bool(before) and before[-1] in _BEING and (not after or after[0] in _PLACES - {"to", "with"})
    if after[:1] == ["and"]:
        return follows_a_verb and bool({*after[1:2]} & (_VERBS | {"it", "which"}))
    return follows_a_verb and (not after or after[0] in _AFTER or after[0].endswith("ing") or bool(kind))


def _kind(word: str) -> str:
    is_number = re.fullmatch(r"\W*\d.*|hundred|thousand|million|dozen", word)
    return "colour" if word in COLOURS else "number" if is_number else ""
