"""Tells an experience from what teachers often write instead: a caption, an answer, or a copy of the sample."""

import functools
import logging
import re
from collections.abc import Sequence

from evaluate.words import content_words, is_question, unspaced_characters, words

log = logging.getLogger(__name__)
_DIRECTIVES = re.compile(
    r"\b(rewrit|rewor|rephras|restat|repeat|clarif|disambiguat|reformulat|replac|resolv|specif|interpret|infer|identif"
    r"|keep|avoid|turn|convert|expand|mak|writ|ask|stat|nam|us|includ|ensur|respond|repl|output|add|giv|guess"
    r"|say|cop|put|fix|shorten|correct|edit|chang|swap|return|paraphras|simplif|proofread|translat|remov|delet|drop)"
    r"(e|y|d|ing|ying)?\b|\b(not|never|no) answer|\blikel\w+ meaning"
)
_ENGLISH = frozenset("the and of to is are with it on that this".split())
_FOREIGN_WORDS = 8
"""So many words, with none of those among them, are taken for another language."""
_SUBJECTS = re.compile(
    r"\b(question|instruction|request|quer|phrase|prompt|caption|route|word|sentence|referen|rewrit|input)"
)
_CAPTION = re.compile(r"^\W*(in )?(th(e|is)|an?) (image|picture|photo|scene)\b|^\W*there (is|are)\b")
_CHINESE_OR_JAPANESE = re.compile("[\u3040-\u30ff\u4e00-\u9fff]")
_THEIR_SUBJECTS = re.compile(
    "问题|問題|提问|提問|指令|指示|请求|請求|要求|改写|改寫|重写|重寫|句|词|詞|質問|依頼|書き換|言い換|表現"
)
_OPENING_QUOTES = "\"'\u201c\u2018\u300c\u00ab"
_CLOSING_QUOTES = "\"'\u201d\u2019\u300d\u00bb"
_QUOTED_WORDS = 4
_QUOTED_CHARACTERS = 6
BREVITY = re.compile(
    r"\b(?:(?:one|single|two|few)[ -]words?|brief(?:ly)?|concise(?:ly)?|terse(?:ly)?|yes or no"
    r"|(?:a|single|short) phrase|short(?:er|est)? (?:answer|repl|respons)\w*|(?:it|answers?|repl(?:y|ies)|be) short"
    r"|(?:with|only|just|as) (?:a|the) number)\b",
    re.IGNORECASE,
)
_SHORTEST_RULE = 25
"""In characters, for a language whose words are not known here."""


def quotes(text: str, sample_texts: Sequence[str], known: str = "") -> bool:
    """Whether the text has four words in a row of the sample's (without spaces, six characters), or all of them.

    Runs of common words, and what `known` already says, do not count. A single word counts only in quotation marks.
    """
    own, before = (f" {' '.join(words(one))} " for one in (text, known))
    for sample_text in sample_texts:
        theirs = words(sample_text)
        is_unspaced = 2 * unspaced_characters(sample_text) > len(theirs)
        size = min(_QUOTED_CHARACTERS if is_unspaced else _QUOTED_WORDS, len(theirs))
        for run in (" ".join(theirs[at : at + size]) for at in range(len(theirs) - size + 1)):
            if f" {run} " not in own or f" {run} " in before:
                continue
            telling = [word for word in content_words(run) if not _SUBJECTS.match(word)]
            marked = re.search(rf"[{_OPENING_QUOTES}]{re.escape(run)}\W?[{_CLOSING_QUOTES}]", text.lower())
            if telling and (size > 1 or marked):
                return True
    return False


def objection(text: str, sample_texts: Sequence[str], known: str = "") -> str | None:
    """Why the text is no experience, or None. `known` is the experience that the teacher was shown."""
    lower = text.lower()
    if not words(text):
        return "empty"
    if _CAPTION.search(lower) and not re.search(r"\b(you|should|must)\b", lower):
        return "a caption, not an instruction"
    if not _instructs(lower):
        return "an answer or a caption, not an instruction"
    if quotes(text, sample_texts, known):
        return "quotes the sample"
    return None


def _instructs(text: str) -> bool:
    if _DIRECTIVES.search(text) and _SUBJECTS.search(text):
        return not text.endswith("?") or "." in text
    letters = [character for character in text if character.isalpha()]
    latin = [letter for letter in letters if letter < "\u0250"]
    may_be_english = len(words(text)) < _FOREIGN_WORDS or _ENGLISH.intersection(words(text))
    if 2 * len(latin) >= len(letters) and may_be_english:
        return False
    if is_question(text[-1:]):
        return False
    if _CHINESE_OR_JAPANESE.search(text):
        return bool(_THEIR_SUBJECTS.search(text))
    _say_unchecked()
    return len(text) >= _SHORTEST_RULE


@functools.cache
def _say_unchecked() -> None:
    log.warning(
        "The teacher writes in a language other than English, Chinese or Japanese, so its rules are not told from "
        "captions. Only their scores decide."
    )
