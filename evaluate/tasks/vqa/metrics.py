"""Scores an answer against its references."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from sacrebleu.metrics.bleu import BLEU

_NUMBERS = {word: str(n) for n, word in enumerate("zero one two three four five six seven eight nine ten".split())}
_NEGATED = "ai are ca could did does do had has have is might must need ought sha should was were wo would".split()
_ENDINGS = {
    "d": "he how it somebody someone something there they where who you",
    "ll": "how it somebody someone something they what who why you",
    "re": "there they what why you",
    "s": "he how somebody someone that there what when where who why",
    "ve": "could might must not should they we what where who would you",
}
"""Contractions that cannot be taken for another word without their apostrophe, unlike "its" or "well"."""
_CONTRACTIONS = [
    *(f"{stem}n't" for stem in _NEGATED),
    *(f"{stem}'{ending}" for ending, stems in _ENDINGS.items() for stem in stems.split()),
    *("i'm", "i've", "ma'am", "o'clock", "y'all"),
]
_WORDS = _NUMBERS | {"none": "0"} | {word.replace("'", ""): word for word in _CONTRACTIONS}
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_BLEU = BLEU(max_ngram_order=1, tokenize="none", smooth_method="none", effective_order=True)


@functools.lru_cache(maxsize=65536)
def normalise(answer: str) -> str:
    """As the VQA evaluation does: case, punctuation, full stops, number words, articles and contractions."""
    text = original = " ".join(answer.lower().replace("\u2019", "'").split())
    grouped_digits = re.search(r"\d,\d", original)
    for mark in set(_PUNCTUATION) & set(original):
        joins = grouped_digits or f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if joins else " ")
    words = re.sub(r"\.(?!\d)", "", text).split()
    return " ".join(_WORDS.get(word, word) for word in words if word not in ("a", "an", "the"))


def accuracy(answer: str, references: Sequence[str]) -> float:
    """Leave-one-out over ten references. With fewer, any match scores 1."""
    wanted = normalise(answer) or answer.strip().lower()  # the answer "A" is more than an article
    matches = sum((normalise(one) or one.strip().lower()) == wanted for one in references) if wanted else 0
    count = len(references)
    if count < 10:
        return float(matches > 0)
    return (matches * min(3, matches - 1) + (count - matches) * min(3, matches)) / (3 * count)


def bleu1(answer: str, references: Sequence[str]) -> float:
    score: float = _BLEU.sentence_score(normalise(answer), sorted({normalise(one) for one in references})).score
    return min(1.0, round(score / 100, 12))


def token_f1(answer: str, references: Sequence[str]) -> float:
    """The best overlap of words with any reference."""
    words = Counter(normalise(answer).split())
    others = [Counter(normalise(reference).split()) for reference in set(references)]
    return max(2 * (words & other).total() / max(1, words.total() + other.total()) for other in others)


def is_refusal(answer: str) -> bool:
    return normalise(answer) in ("unanswerable", "unsuitable", "unsuitable image")
