"""Scores an answer against its references: ten under the VQA rules, and fewer in any language."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from sacrebleu.metrics.bleu import BLEU

from evaluate.declining import declines
from evaluate.tasks.vqa.sentences import gives
from evaluate.tasks.vqa.tokens import tokens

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
_ARTICLES = ("a", "an", "the")
_ARTICLE = re.compile(r"(?<![\w'-])(?:(?i:an|the)\s+(?=\W*\w)|(?:a|^A)\s+(?!(?:and|or|is)\b)(?=\W*[^\W\d][\w-]))")
"""An "A" before a mark, a number or another letter is a letter."""
_LABELLED = re.compile(r"(?is)<answer>(.*?)</answer>|\\boxed\{(.*?)\}|\banswer\**\s*(?:is\b\s*:?|:)[\s*]*([^\n]+)")
_TENS = {word: 10 * n for n, word in enumerate("twenty thirty forty fifty sixty seventy eighty ninety".split(), 2)}
_TEENS = "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen".split()
_LARGER_NUMBERS = _TENS | {word: n for n, word in enumerate(_TEENS, 11)}
_BOOLEANS: dict[tuple[str, ...], tuple[str, ...]] = {("true",): ("yes",), ("false",): ("no",)}
_VQA_REFERENCES = 10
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
    return " ".join(_WORDS.get(word, word) for word in words if word not in _ARTICLES)


def submitted(answer: str) -> str:
    """What is compared with ten references. The answer "A" is more than an article."""
    return normalise(answer) or answer.strip().lower()


@functools.lru_cache(maxsize=65536)
def own_words(answer: str) -> tuple[str, ...]:
    """For a user's own rows, in any language."""
    words: list[str] = []
    for word in tokens(_ARTICLE.sub("", answer)):
        if words and words[-1] in _TENS and _NUMBERS.get(word, "0") not in ("0", "10"):
            words[-1] = str(_TENS[words[-1]] + int(_NUMBERS[word]))
        else:
            words.append(word)
    found = tuple(str(_LARGER_NUMBERS.get(word) or _WORDS.get(word, word)) for word in words)
    return _BOOLEANS.get(found, found) or tuple(answer.split())


def matches(reply: str, reference: str) -> bool:
    """As it is, after a label such as "Answer:", or as what an English sentence states."""
    answer = next((found[found.lastindex or 0] for found in reversed(list(_LABELLED.finditer(reply)))), reply)
    if own_words(reference) in (own_words(reply), own_words(answer)):
        return True
    sentence = re.split(r"(?<=\w\w)[.!](?:\s|$)|\n", answer.strip())[0]
    return "?" not in sentence and gives(own_words(re.sub(r"[,;](?!\d)", " and ", sentence)), own_words(reference))


def _words(answer: str, references: Sequence[str]) -> tuple[tuple[str, ...], set[tuple[str, ...]]]:
    if len(references) < _VQA_REFERENCES:
        return own_words(answer), set(map(own_words, references))
    return tuple(normalise(answer).split()), {tuple(normalise(one).split()) for one in references}


def accuracy(answer: str, references: Sequence[str]) -> float:
    """Leave-one-out over ten references. With fewer, any match scores 1."""
    count = len(references)
    if not answer.strip():
        return 0.0
    if count < _VQA_REFERENCES:
        return float(any(matches(answer, reference) for reference in references))
    same = list(map(submitted, references)).count(submitted(answer))
    return (same * min(3, same - 1) + (count - same) * min(3, same)) / (3 * count)


def bleu1(answer: str, references: Sequence[str]) -> float:
    words, others = _words(answer, references)
    score: float = _BLEU.sentence_score(" ".join(words), sorted(map(" ".join, others))).score
    return min(1.0, round(score / 100, 12))


def token_f1(answer: str, references: Sequence[str]) -> float:
    """The best overlap of words with any reference."""
    words, others = _words(answer, references)
    return max(2 * (Counter(words) & Counter(other)).total() / max(1, len(words) + len(other)) for other in others)


def is_refusal(answer: str) -> bool:
    return declines(answer) or " ".join(own_words(answer)) in ("unanswerable", "unsuitable", "unsuitable image")
