"""Splits an answer in any language into words, without what leaves its meaning unchanged."""

import math
import unicodedata

import regex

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


def tokens(text: str) -> list[str]:
    """Case, width, punctuation and Markdown go. Accents, signs, decimal marks and units stay with their word."""
    text = regex.sub(r"(?<=\d)(?=\p{Decomposition_Type=Fraction})", " ", text)  # one and a half is not 11/2
    text = regex.sub(r"(?<=\d)(?=[\u00b2\u00b3\u00b9\u2070-\u2079])", "^", text)  # nor is ten squared 102
    text = _SILENT.sub("", unicodedata.normalize("NFKC", text).casefold()).translate(_SAME)
    text = regex.sub(
        r"""(?<!\w)(["'])(.*?)\1(?!\w)""", r" \2 ", text.replace("''", '"')
    )  # what is left is feet or inches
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


def word_count(text: str) -> int:
    """Without spaces, a word is taken to have two Chinese characters, or four letters of another script."""
    spaced, chinese = regex.subn(r"\p{Han}", " ", text)
    spaced, letters = regex.subn(_UNSPACED, " ", spaced)
    return len(regex.findall(r"\w\S*", spaced)) + math.ceil(chinese / 2 + letters / 4)
