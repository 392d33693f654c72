"""A spreadsheet's number, date or time as its format shows it, for the usual formats in English."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"([^#0?\[/]*)([#0,]+)(?:\.(0*)(#*))?([^#0?\[/]*)")
_BY_COUNTRY = re.compile(r"general$|mm-dd-yy$|m/d/yy h:mm$|\[\$-(f800|f400|x-sys)")
"""Formats that each computer shows in its own way."""
_DATE_PARTS = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "dddd": "%A", "ddd": "%a", "dd": "%d"}
_DATE_PARTS |= {"hh": "%H", "nn": "%M", "ss": "%S", "am/pm": "%p"}


def shown(value: Any, code: str) -> Any:
    """Text, or a plain number as it is. Raises ValueError with the format if it is not one of the usual ones."""
    if not isinstance(value, int | float):
        return _moment(value, code)
    if code.lower() in ("general", "@"):
        return float(f"{value:.15g}") if isinstance(value, float) else value  # all that a spreadsheet keeps
    if re.fullmatch(r"# (\?+)/\1", code):
        whole, part = divmod(Fraction(abs(value)).limit_denominator(10 ** (code.count("?") // 2) - 1), 1)
        return "-" * (value < 0) + " ".join(str(one) for one in (whole, part) if one) or "0"
    pattern = re.sub(r'[_*].|["\\]', "", re.sub(r"\[\$([^\]-]*)[^\]]*\]", r"\1", code.partition(";")[0]))
    if not (found := _NUMBER.fullmatch(pattern)) or found[2].endswith(","):
        raise ValueError(code)
    before, digits, decimals, optional, after = found.groups("")
    amount = abs(Decimal(str(value))) * (100 if "%" in after else 1)
    amount = amount.quantize(Decimal(1).scaleb(-len(decimals + optional)), ROUND_HALF_UP)
    text = f"{amount:,}" if "," in digits else f"{amount:0{digits.count('0') + bool(decimals) + len(decimals)}}"
    return f"{'-' * (value < 0)}{before}{text}{after}".strip()


def _moment(value: Any, code: str) -> str:
    form = re.sub(r'^\[\$-(0*409|en-us)\]|;@$|["\\]', "", code.lower())
    if isinstance(value, datetime.timedelta) and form in ("[h]:mm", "[h]:mm:ss"):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * form.endswith("ss")
    if isinstance(value, datetime.timedelta) or ("[" in form and not _BY_COUNTRY.match(form)) or ".0" in form:
        raise ValueError(code)
    if _BY_COUNTRY.match(form):
        return str(value.isoformat()).removesuffix("T00:00:00")
    form = re.sub(r"(?<=h:)m+|m+(?=:s)", lambda minutes: "n" * len(minutes[0]), form)

    def part(found: re.Match[str]) -> str:
        if (directive := _DATE_PARTS.get(found[0] * (2 if len(found[0]) == 1 else 1))) is None:
            raise ValueError(code)
        text: str = value.strftime("%I" if directive == "%H" and "am/pm" in form else directive)
        return str(int(text)) if len(found[0]) == 1 else text

    return re.sub(r"am/pm|([a-z])\1*", part, form)
