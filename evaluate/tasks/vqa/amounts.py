"""Reads a number as documents and models write it, with its sign."""

import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import regex

_AMOUNT = regex.compile(
    r"""
    (?P<sign>[-+])?\ ?
    (?P<before>[A-Z]{0,3}\p{Sc}|[A-Z]{2,3})?\ ?
    (?P<sign_after_unit>-)?
    (?P<bracket>\()?(?P<digits>[0-9][0-9,.'\ ]*?|\.[0-9]+)(?(bracket)\))\ ?
    (?P<after>\p{Sc}|%|[A-Z]{3})?
    (?P<closing_sign>-)?
    """,
    regex.VERBOSE,
)
_GROUPED = r"[1-9][0-9]{{0,2}}(?:{0}[0-9]{{2}})*(?:{0}[0-9]{{3}})+"
_WITH_A_POINT = regex.compile(rf"(?:{_GROUPED.format('[,_]')}|[0-9]*)(?:\.[0-9]+)?")
_WITH_A_COMMA = regex.compile(rf"(?:{_GROUPED.format('[._]')}|[0-9]+)(?:,[0-9]+)?")
_LONGEST = 60


@dataclass(frozen=True, slots=True)
class Amount:
    number: Decimal
    unit: str = ""
    """A currency or a per cent sign, if one was written."""

    def equals(self, other: "Amount") -> bool:
        """A unit may be left out, but not be another."""
        return self.number == other.number and (self.unit == other.unit or not (self.unit and other.unit))

    def as_json(self) -> int | float:
        return int(self.number) if self.number == self.number.to_integral_value() else float(self.number)


def amount_of(value: Any) -> Amount | None:
    """Reads a JSON number, or a text that is one number, such as "RM 1,200.50". Brackets make it negative."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = Decimal(str(value))
        return Amount(number) if number.is_finite() else None
    if not isinstance(value, str) or len(value) > _LONGEST:
        return None
    if regex.search(r"\p{No}", value):  # ten squared is not 102
        return None
    text = unicodedata.normalize("NFKC", value).strip().removesuffix(".").replace("\u2212", "-")
    is_in_brackets = text.startswith("(") and text.endswith(")")
    found = _AMOUNT.fullmatch(text[1:-1].strip() if is_in_brackets else text)
    if not found:
        return None
    size = _size(found["digits"])
    if size is None:
        return None
    has_minus = "-" in (found["sign"], found["sign_after_unit"], found["closing_sign"])
    is_negative = has_minus or is_in_brackets or bool(found["bracket"])
    return Amount(-size if is_negative else size, found["before"] or found["after"] or "")


def _size(digits: str) -> Decimal | None:
    """1,200 is twelve hundred, while 1,20 and 1.200,50 have a decimal comma."""
    digits = regex.sub(r"[' ]", "_", digits)
    if _WITH_A_POINT.fullmatch(digits):
        return Decimal(regex.sub(r"[,_]", "", digits))
    if _WITH_A_COMMA.fullmatch(digits):
        return Decimal(regex.sub(r"[._]", "", digits).replace(",", "."))
    return None


def wanted_amount(reference: Any) -> Amount | None:
    """Reads a reference. A code such as "007" or "INV123" is no number, nor is "60.000", which has two readings."""
    if isinstance(reference, str) and regex.search(r"^0[0-9]|\p{L}|^[1-9][0-9]{0,2}\.[0-9]{3}$", reference.strip()):
        return None
    return amount_of(reference)
