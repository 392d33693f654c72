"""The words of an instruction, whatever its case and punctuation, in any script."""

import functools
import re
import unicodedata
from collections.abc import Collection

_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
"""Thai, Lao, Burmese, Khmer, kana and Chinese characters."""

_COMMON = frozenset(
    """a about all also an and any are as at be been but by can could did do does for from had has have he her here him
    his how i if image in into is it its many me much my no not of on one ones or photo picture s she so some that the
    their them there these they this those to up was we were what when where which who why will with would yes you
    your""".split()
)
_COMMON_CHARACTERS = frozenset(
    "的了是在有这這那个個吗嗎呢吧啊什么麼哪我你他她它们們一和不就也都里裡图圖片のはがをにでともかですまこそあれ何"
)
_ASKING = re.compile("什么|什麼|哪|谁|誰|多少|怎么|怎麼|几个|幾個|[吗嗎呢か]$|[?\uff1f\u061f]$")
QUESTION_WORDS = frozenset(
    """what which who whose whom where when why how
    is are was were do does did can could has have had will would should""".split()
)


def words(text: str) -> list[str]:
    """In a script without spaces, each character counts as a word. A vowel sign or an accent stays with its letter."""
    if text.isascii():
        return spaced_words(text)
    found: list[str] = []
    in_word = after_letter = False
    for character in unicodedata.normalize("NFC", text.lower()):
        if unicodedata.category(character).startswith("M") and after_letter:
            found[-1] += character
            continue
        after_letter = character.isalnum() or character == "_"
        continues = after_letter and not _UNSPACED.match(character)
        if continues and in_word:
            found[-1] += character
        elif after_letter:
            found.append(character)
        in_word = continues
    return found


def has_phrase(text: str, phrase: str) -> bool:
    return _padded(phrase) in _padded(text)


@functools.lru_cache(maxsize=4096)
def _padded(text: str) -> str:
    return f" {' '.join(words(text))} "


def around(text: str, phrase: str) -> tuple[str, str]:
    """Returns what stands before and after a phrase that the text has, as it was typed."""
    text, spans = _spans(text)
    wanted = words(phrase)
    found = words(text)
    first = next(at for at in range(len(found)) if found[at : at + len(wanted)] == wanted)
    return text[: spans[first][0]], text[spans[first + len(wanted) - 1][1] :]


def without_edges(text: str, unwanted: Collection[str]) -> str:
    """Returns the text from the first word that is not `unwanted` to the last such word."""
    text, spans = _spans(text)
    kept = [span for span, word in zip(spans, words(text), strict=True) if word not in unwanted]
    return text[kept[0][0] : kept[-1][1]] if kept else ""


def _spans(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Returns the text with its accents composed, and where each of its words starts and ends."""
    text, lower = (unicodedata.normalize("NFC", one) for one in (text, text.lower()))
    spans = []
    end = 0
    for word in words(text):
        start = lower.index(word, end)
        spans.append((start, end := start + len(word)))
    return text if len(text) == len(lower) else lower, spans


def spaced_words(text: str) -> list[str]:
    """Returns the runs of letters and digits, which are the words by which an experience of format 1 decides."""
    return re.findall(r"\w+", text.lower())


def unspaced_characters(text: str) -> int:
    """Counts the characters that are of a script without spaces."""
    return len(_UNSPACED.findall(text))


def content_words(text: str) -> set[str]:
    return set(words(text)) - _COMMON - _COMMON_CHARACTERS


def opens_a_question(text: str) -> bool:
    return any(word in QUESTION_WORDS for word in spaced_words(text)[:1])


def is_question(text: str) -> bool:
    """A question is known by its first word in English, its question word in Chinese or Japanese, or its mark."""
    return opens_a_question(text) or bool(_ASKING.search(text.rstrip(" \n\u3002")))
