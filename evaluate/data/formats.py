"""A spreadsheet's number, date or time as its format shows it, in English."""

import calendar
import datetime
import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from typing import Any

from openpyxl.utils.datetime import from_excel, to_excel

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|y+|m+|d+|h+|s+(?:\.0+)?|a{3,}'
    r"|(?:[#0]+ +)?[#?0]+/(?:[1-9]\d*|[#?0]+)|(?:[#?0][#?0,]*\.?[#?0,]*|\.[#?0]+)(?:e[+-]0+)?|.",
    re.IGNORECASE,
)
_BY_COUNTRY = re.compile(r"mm-dd-yy$|m/d/yy h:mm$|\[\$-(F800|F400|x-sys)", re.IGNORECASE)
"""Formats that each computer shows in its own way."""
_ENGLISH = re.compile(r"\[\$-(0*[0-9a-f]{1,2}09|en\b)", re.IGNORECASE)


def shown(value: Any, code: str, epoch: datetime.datetime) -> Any:
    """Text, or a plain number as it is. Raises ValueError with the format if it is not understood."""
    is_number = isinstance(value, int | float)
    if isinstance(value, float):
        value = float(f"{value:.15g}")  # all the digits that a spreadsheet keeps
    if is_number and code.lower() in ("general", "@"):
        return value
    if isinstance(value, datetime.date | datetime.time) and (_BY_COUNTRY.match(code) or code == "General"):
        return value.isoformat().removesuffix("T00:00:00")
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    try:
        text = _number(value, sections) if is_number else _moment(to_excel(value, epoch), sections[0], epoch)
    except (ValueError, ArithmeticError):
        raise ValueError(code) from None
    return " ".join(text.split())


def _literal(token: str) -> str:
    if token.startswith('"'):
        return token[1:-1]
    if token.startswith("\\"):
        return token[1:]
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if token[0] in "_*" or re.fullmatch(r"(?i)\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", token):
        return ""
    if re.match(r"\[|[A-Za-z]", token):
        raise ValueError(token)
    return token


def _number(value: float, sections: list[list[str]]) -> str:
    """A format may have sections for positive numbers, negative ones and zero."""
    sections = [tokens for tokens in sections if "@" not in tokens] or [["General"]]
    if any(re.match(r"\[[<>=]", token) for tokens in sections for token in tokens):
        raise ValueError("a condition")
    tokens, sign = sections[0], "-" if value < 0 else ""
    if value < 0 and len(sections) > 1:
        tokens, sign = sections[1], ""
    elif value == 0 and len(sections) > 2:
        tokens = sections[2]
    amount = abs(Decimal(str(value))) * 100 ** tokens.count("%")
    places = [index for index, token in enumerate(tokens) if re.match(r"(?i)\.?[#?0]|general", token)]
    texts = ["" if index in places else _literal(token) for index, token in enumerate(tokens)]
    if len(places) == 1:
        texts[places[0]] = _digits(amount, tokens[places[0]])
    elif places:  # such as 000-0000, which is filled from the right
        digits = _digits(amount, "".join(tokens[index] for index in places))
        if not re.fullmatch(r"\d*", digits):
            raise ValueError(digits)
        for index in reversed(places[1:]):
            digits, texts[index] = digits[: -len(tokens[index])], digits[-len(tokens[index]) :]
        texts[places[0]] = digits
    is_zero = not any(re.search("[1-9]", texts[index]) for index in places)
    return ("" if is_zero else sign) + "".join(texts)


def _digits(amount: Decimal, pattern: str) -> str:
    if pattern.lower() == "general":
        return f"{amount.normalize():f}"
    if "/" in pattern:
        return _fraction(Fraction(amount), pattern)
    pattern, _, exponent = pattern.upper().partition("E")
    bare = pattern.rstrip(",")
    amount /= 1000 ** (len(pattern) - len(bare))
    whole, point, decimals = bare.partition(".")
    if exponent:
        if len(whole) != 1:
            raise ValueError(pattern)
        mantissa, power = f"{float(amount):.{len(decimals)}E}".split("E")
        return f"{mantissa}E{int(power):+0{len(exponent)}}"
    rounded = amount.quantize(Decimal(1).scaleb(-len(decimals)), ROUND_HALF_UP)
    before, _, after = f"{rounded:f}".partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    if "," in whole:
        before = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", before)
    return before + point + after.rstrip("0").ljust(decimals.rfind("0") + 1, "0")


def _fraction(amount: Fraction, pattern: str) -> str:
    above, _, below = pattern.partition("/")
    if below[0] in "#?0":
        nearest = amount.limit_denominator(10 ** len(below) - 1)
        numerator, denominator = nearest.numerator, nearest.denominator
    else:
        numerator, denominator = int(amount * int(below) + Fraction(1, 2)), int(below)
    if " " not in above:
        return f"{numerator}/{denominator}"
    whole, numerator = divmod(numerator, denominator)
    return f"{whole or ''} {numerator}/{denominator}" if numerator else str(whole)


def _moment(days: float, tokens: list[str], epoch: datetime.datetime) -> str:
    """A date, a time of day or a duration."""
    decimals = max((token.count("0") for token in tokens if token[0] in "sS"), default=0)
    seconds = round(days * 86400, decimals)
    if seconds < 0:
        raise ValueError("a negative time")
    day = from_excel(max(1, seconds // 86400), epoch)
    units = [token.lower().strip("[]") for token in tokens]
    timed = [index for index, unit in enumerate(units) if re.fullmatch(r"y+|m+|d+|h+|s+(\.0+)?", unit)]
    hour = int(seconds // 3600 % 24)
    foreign = any(token.startswith("[$-") and not _ENGLISH.match(token) for token in tokens)
    texts = []
    for index, (token, unit) in enumerate(zip(tokens, units, strict=True)):
        if foreign and re.fullmatch("m{3,}|d{3,}|am/pm", unit):
            raise ValueError("names in another language")
        if unit in ("am/pm", "a/p"):
            texts.append((token if unit == "a/p" else "AM/PM").split("/")[hour // 12])
        elif index not in timed:
            texts.append("" if token == "@" else _literal(token))
        elif token.startswith("["):
            texts.append(f"{int(seconds // {'h': 3600, 'm': 60, 's': 1}.get(unit[0], 0)):0{len(unit)}}")
        elif unit[0] == "h":
            on_dial = (hour % 12 or 12) if {"am/pm", "a/p"} & set(units) else hour
            texts.append(f"{on_dial:0{len(unit)}}")
        elif unit[0] == "s":
            texts.append(f"{seconds % 60:0{len(unit)}.{decimals}f}")
        elif unit in ("m", "mm") and _is_minute([units[one] for one in timed], timed.index(index)):
            texts.append(f"{int(seconds // 60 % 60):0{len(unit)}}")
        else:
            texts.append(_date_part(day, unit))
    return "".join(texts)


def _is_minute(units: list[str], index: int) -> bool:
    """An m is the month, unless it follows hours or comes before seconds."""
    padded = ["", *units, ""]
    return padded[index].startswith("h") or padded[index + 2].startswith("s")


def _date_part(day: datetime.datetime, unit: str) -> str:
    if unit[0] == "y":
        return str(day.year) if len(unit) > 2 else f"{day.year % 100:02}"
    if len(unit) <= 2:
        return f"{day.month if unit[0] == 'm' else day.day:0{len(unit)}}"
    name = calendar.month_name[day.month] if unit[0] == "m" else calendar.day_name[day.weekday()]
    if unit == "mmmmm":
        return name[0]
    return name[:3] if len(unit) == 3 else name
