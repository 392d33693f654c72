"""Tells a usable experience from what teachers often write instead."""

import re
from collections.abc import Sequence

from optimize.words import content_words, words

_DIRECTIVES = re.compile(
    r"\b(rewrit|rewor|rephras|restat|repeat|clarif|disambiguat|reformulat|replac|resolv|specif|interpret|infer|identif"
    r"|keep|avoid|turn|convert|expand|mak|writ|ask|stat|nam|us|includ|ensur|respond|repl|output|add|giv|guess)"
    r"(e|y|d|ing|ying)?\b"
)
_SUBJECTS = re.compile(
    r"\b(question|instruction|request|quer|phrase|prompt|caption|route|word|sentence|referen|rewrit|input)"
)
_CAPTION = re.compile(r"^\W*(in )?(th(e|is)|an?) (image|picture|photo|scene)\b|^\W*there (is|are)\b")
_QUOTED_WORDS = 4


def token_count(text: str) -> int:
    """About four characters a token, which holds for any model without loading its tokenizer."""
    return -(-len(text) // 4)


def quotes(text: str, sample_texts: Sequence[str], known: str = "") -> bool:
    """Whether the text has four words in a row of the sample's, or a shorter one whole.

    Runs of common words, and what `known` already says, do not count.
    """
    own, before = (f" {' '.join(words(one))} " for one in (text, known))
    for sample_text in sample_texts:
        theirs = words(sample_text)
        size = min(_QUOTED_WORDS, len(theirs))
        for run in (" ".join(theirs[at : at + size]) for at in range(len(theirs) - size + 1)):
            telling = [word for word in content_words(run) if not _SUBJECTS.match(word)]
            bare = f" {run} " in own and (
                size > 1 or re.search(rf"[\"'\u201c\u2018]{re.escape(run)}\W?[\"'\u201d\u2019]", text.lower())
            )
            if telling and bare and f" {run} " not in before:
                return True
    return False


def objection(text: str, sample_texts: Sequence[str], known: str = "") -> str | None:
    """Why the text is no experience, or None. `known` is the experience that the teacher was shown."""
    lower = text.lower()
    if not words(text):
        return "empty"
    if _CAPTION.search(lower) and not re.search(r"\b(you|should|must)\b", lower):
        return "a caption, not an instruction"
    if not (_DIRECTIVES.search(lower) and _SUBJECTS.search(lower)) or (text.endswith("?") and "." not in text):
        return "an answer or a caption, not an instruction"
    if quotes(text, sample_texts, known):
        return "quotes the sample"
    return None
