"""Scores an answer against its references: ten under the VQA rules, and fewer in any language.

It errs towards no. A sentence that denies, wavers or names a rival gives nothing.
"""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import regex
from sacrebleu.metrics.bleu import BLEU

from evaluate.declining import declines
from evaluate.tasks.vqa.quantities import members_of, states_the_same

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[\p{{L}}--{_UNSPACED}]"
_INSIDE = rf"[{_LETTER}\p{{M}}0-9]"
_SILENT = regex.compile(
    r"[\p{Cf}\p{Variation_Selector}\u0640\u064b-\u0652\u0670\u05b0-\u05bd\u05c1\u05c2]|(?<=i)\u0307"
)
"""Invisible marks, the optional vowels of Arabic and Hebrew, and the dot that a capital Turkish I leaves."""
_SAME = str.maketrans(
    "\u201c\u201d\u2018\u2032\u2019\u02bc\u2212\u2010\u2013\u2044\u066a\u066b\u066c", "\"\"''''---/%.,"
)
_TOKEN = regex.compile(
    rf"""
    (?P<bound>[<>\u2264\u2265]\ ?)?
    (?P<sign>(?<!{_INSIDE}|[-%\u00b0])[-+])?
    (?P<currency>\p{{Sc}}\ ?)?
    (?P<number>(?:(?<!{_INSIDE}|\.)\.)?[0-9]+(?:[.,:/^][0-9]+)*)
    (?P<unit>\ ?(?:[%\u00b0]|\p{{Sc}}(?![0-9]))|\+(?![0-9])|["'](?!\p{{L}}))?
    | {_LETTER}{{1,2}}(?:\++|[-\#])(?!{_INSIDE}|-)    # B+, AB-, C++, F#
    | {_LETTER}(?:{_INSIDE}|['.](?={_LETTER}))*
    | [\p{{L}}\p{{N}}]\p{{M}}*                         # a character of a script without spaces
    | [\p{{Sm}}\p{{Sc}}\p{{So}}&%--[|~]]
    """,
    regex.VERBOSE | regex.V1,
)
_THOUSANDS = regex.compile(r"[1-9][0-9]{0,2}(,[0-9]{2})*(,[0-9]{3})+(\.[0-9]+)?")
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
    "i'm",
    "i've",
    "ma'am",
    "o'clock",
    "y'all",
]
_WORDS = _NUMBERS | {"none": "0"} | {word.replace("'", ""): word for word in _CONTRACTIONS}
_ARTICLES = ("a", "an", "the")
_ARTICLE = re.compile(r"(?<![\w'-])(?:(?i:an|the)\s+(?=\W*\w)|(?:a|^A)\s+(?!(?:and|or|is)\b)(?=\W*[^\W\d][\w-]))")
"""An "A" before a mark, a number or another letter is a letter."""
_LABELLED = re.compile(r"(?is)<answer>(.*?)</answer>|\\boxed\{(.*?)\}|\banswer\**\s*(?:is\b\s*:?|:)[\s*]*([^\n]+)")
_WHAT_IS_STATED = re.compile(r"(?i)(?:the [a-z' ]{1,40}|it) (?:is|was|shows|reads)(?: on| at)? (.+)")
_TENS = {word: 10 * n for n, word in enumerate("twenty thirty forty fifty sixty seventy eighty ninety".split(), 2)}
_TEENS = "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen".split()
_LARGER_NUMBERS = _TENS | {word: n for n, word in enumerate(_TEENS, 11)}
_BOOLEANS: dict[tuple[str, ...], tuple[str, ...]] = {("true",): ("yes",), ("false",): ("no",)}
_VQA_REFERENCES = 10
"""A row with so many references is a benchmark's, and is scored by the VQA rules. One with fewer is a user's own."""
_AGREEING = 3
"""Under the VQA rules, an answer is wholly right if so many of the people gave it."""
_AFTER_A_VERDICT = _BEING | frozenset("and it there they he she this i".split())
"""After "yes" or "no", these show that the word was a verdict, unlike in "no dogs"."""
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_BLEU = BLEU(max_ngram_order=1, tokenize="none", smooth_method="none", effective_order=True)


def tokens(text: str) -> list[str]:
    """Case, width, punctuation and Markdown go. Accents, signs, decimal marks and units stay with their word."""
    text = regex.sub(r"(?<=\d)(?=\p{Decomposition_Type=Fraction})", " ", text)  # one and a half is not 11/2
    text = regex.sub(r"(?<=\d)(?=[\u00b2\u00b3\u00b9\u2070-\u2079])", "^", text)  # nor is ten squared 102
    text = _SILENT.sub("", unicodedata.normalize("NFKC", text).casefold()).translate(_SAME)
    text = regex.sub(r"""(?<!\w)(["'])(.*?)\1(?!\w)""", r" \2 ", text.replace("''", '"'))  # leaving feet and inches
    text = regex.sub(r"\d", lambda digit: str(unicodedata.digit(digit[0], digit[0])), text)
    found: list[str] = []
    for token in _TOKEN.finditer(text):
        found += _numbers(token) if token["number"] else [token[0].replace(".", "")]
    return found


def _numbers(token: regex.Match[str]) -> list[str]:
    """Commas group thousands, or one is a decimal mark, or they make a list."""
    bound, sign, currency, number, unit = (part.strip() for part in token.groups(""))
    if _THOUSANDS.fullmatch(number):
        number = number.replace(",", "")
    elif regex.fullmatch(r"[0-9]+,[0-9]+", number):
        number = number.replace(",", ".")
    if number.startswith("."):
        number = f"0{number}"
    if regex.fullmatch(r"[0-9]+\.[0-9]+", number) and not regex.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", number):
        number = number.rstrip("0").rstrip(".")  # but in some countries 1.000 is a thousand
    return f"{bound}{sign.strip('+')}{number}{currency}{unit}".split(",")


@functools.lru_cache(maxsize=65536)
def word_count(text: str) -> int:
    """Without spaces, a word is taken to have two Chinese characters, or four letters of another script."""
    spaced, chinese = regex.subn(r"\p{Han}", " ", text)
    spaced, letters = regex.subn(_UNSPACED, " ", spaced)
    return len(regex.findall(r"\w\S*", spaced)) + math.ceil(chinese / 2 + letters / 4)


def gives(words: Sequence[str], reference: Sequence[str]) -> bool:
    """Tells whether a sentence states the reference.

    `words` are those of the reply's first sentence, without articles, and with "and" for each comma.
    """
    words = list(words)
    reference = list(reference)
    if reference in (["yes"], ["no"]):
        return _opens_with_verdict(words, reference[0])
    for start in range(len(words)):
        end = start + len(reference)
        if words[start:end] == reference and _is_stated(words[:start], reference, words[end:]):
            return True
    return False


def _opens_with_verdict(words: list[str], verdict: str) -> bool:
    if words[:1] != [verdict]:
        return False
    if len(words) == 1:
        return True
    opposite = "no" if verdict == "yes" else "yes"
    says_both = words[2:3] == [opposite]  # as in "yes and no"
    return words[1] in _AFTER_A_VERDICT and not says_both


def _is_stated(before: list[str], reference: Sequence[str], after: list[str]) -> bool:
    """Tells whether the reference is the sentence's answer, by the words that stand before and after it."""
    rest = [*before, *after]
    kind = _kind(reference[0]) if len(reference) == 1 else ""
    if kind == "number" and not before and len(after) == 1:  # "2 dogs"
        return _is_a_plural_noun(after[0])
    has_a_verb = any(word in _VERBS for word in rest)
    if not has_a_verb or _DOUBTS.search(" ".join(rest)) or _BESIDE.search(" ".join(before)):
        return False
    has_a_rival = kind and any(_kind(word) == kind for word in rest)
    if has_a_rival:  # "The mug on the white table is red."
        follows_being = bool(before) and before[-1] in _BEING
        return follows_being and (not after or after[0] in _PLACES - {"to", "with"})
    follows_a_verb = not before or before[-1] in _BEFORE or before[-1].endswith("ing")
    if not follows_a_verb:
        return False
    if not after:
        return True
    if after[0] == "and":  # "It is red, and it shines" states red, and "It is red and round" more than that.
        return len(after) > 1 and (after[1] in _VERBS or after[1] in ("it", "which"))
    return after[0] in _AFTER or after[0].endswith("ing") or bool(kind)


def _is_a_plural_noun(word: str) -> bool:
    return len(word) > 3 and word.endswith("s") and not _kind(word.removesuffix("s"))


def _kind(word: str) -> str:
    """Returns "colour", "number" or ""."""
    if word in COLOURS:
        return "colour"
    return "number" if re.fullmatch(r"\W*\d.*|hundred|thousand|million|dozen", word) else ""


@functools.lru_cache(maxsize=65536)
def normalise(answer: str) -> str:
    """Normalises as the VQA evaluation does: case, punctuation, full stops, number words, articles, contractions."""
    original = " ".join(answer.lower().replace("\u2019", "'").split())
    text = original
    grouped_digits = re.search(r"\d,\d", original)
    for mark in set(_PUNCTUATION) & set(original):
        joins = grouped_digits or f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if joins else " ")
    words = re.sub(r"\.(?!\d)", "", text).split()
    return " ".join(_WORDS.get(word, word) for word in words if word not in _ARTICLES)


def submitted(answer: str) -> str:
    """Returns what is compared with ten references. The answer "A" is more than an article."""
    return normalise(answer) or answer.strip().lower()


@functools.lru_cache(maxsize=65536)
def own_words(answer: str) -> tuple[str, ...]:
    """Returns the words by which an answer to a user's own row is compared, in any language."""
    words: list[str] = []
    for word in tokens(_ARTICLE.sub("", answer)):
        is_one_to_nine = word in _NUMBERS and word not in ("zero", "ten")
        if is_one_to_nine and words and words[-1] in _TENS:  # "twenty one"
            words[-1] = str(_TENS[words[-1]] + int(_NUMBERS[word]))
        else:
            words.append(word)
    found = tuple(str(_LARGER_NUMBERS.get(word) or _WORDS.get(word, word)) for word in words)
    return _BOOLEANS.get(found, found) or tuple(answer.split())


def label_of(answer: str) -> str:
    """Returns one text for all the spellings of an answer, such as "Pink-Lady" and "pink lady."."""
    return " ".join(own_words(answer))


def matches(reply: str, reference: str) -> bool:
    """A reply matches as it is, after a label such as "Answer:", or by what an English sentence states."""
    answer = _after_last_label(reply)
    if own_words(reference) in (own_words(reply), own_words(answer)):
        return True
    if members_of(reference):
        return _words_in_any_order(answer) == _words_in_any_order(reference)
    if states_the_same(answer, reference):
        return True
    sentence = re.split(r"(?<=\w\w)[.!](?:\s|$)|\n", answer.strip())[0]
    stated = _WHAT_IS_STATED.match(sentence)
    if stated and states_the_same(stated[1], reference):
        return True
    if "?" in sentence:
        return False
    without_commas = re.sub(r"[,;](?!\d)", " and ", sentence)
    return gives(own_words(without_commas), own_words(reference))


def _after_last_label(reply: str) -> str:
    """Returns the whole reply if it has no label."""
    labelled = list(_LABELLED.finditer(reply))
    if not labelled:
        return reply
    last = labelled[-1]
    return last[last.lastindex or 0]


def _words_in_any_order(members: str) -> Counter[str]:
    return Counter(own_words(members.replace(" and ", ", ")))


def _words(answer: str, references: Sequence[str]) -> tuple[tuple[str, ...], set[tuple[str, ...]]]:
    """Returns the answer's words and each reference's, by the rules that go with the number of references."""
    if len(references) < _VQA_REFERENCES:
        return own_words(answer), set(map(own_words, references))
    return tuple(normalise(answer).split()), {tuple(normalise(one).split()) for one in references}


def accuracy(answer: str, references: Sequence[str]) -> float:
    """Scores leave-one-out over ten references. With fewer, any match scores 1."""
    count = len(references)
    if not answer.strip():
        return 0.0
    if count < _VQA_REFERENCES:
        return float(any(matches(answer, reference) for reference in references))
    same = list(map(submitted, references)).count(submitted(answer))
    leaving_out_one_that_agrees = same * min(_AGREEING, same - 1)
    leaving_out_another = (count - same) * min(_AGREEING, same)
    return (leaving_out_one_that_agrees + leaving_out_another) / (_AGREEING * count)


def bleu1(answer: str, references: Sequence[str]) -> float:
    words, others = _words(answer, references)
    score: float = _BLEU.sentence_score(" ".join(words), sorted(map(" ".join, others))).score
    return min(1.0, round(score / 100, 12))


def token_f1(answer: str, references: Sequence[str]) -> float:
    """Returns the best overlap of words with any reference."""
    words, others = _words(answer, references)
    return max(2 * (Counter(words) & Counter(other)).total() / max(1, len(words) + len(other)) for other in others)


BY_NAME: dict[str, Callable[[str, Sequence[str]], float]] = {"accuracy": accuracy, "bleu1": bleu1, "token_f1": token_f1}


def is_refusal(answer: str) -> bool:
    return declines(answer) or " ".join(own_words(answer)) in ("unanswerable", "unsuitable", "unsuitable image")
