"""Whether a reply states the same date, time, amount or set as a reference, in another form."""

import datetime
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

from dateutil import parser

from evaluate.tasks.vqa.amounts import amount_of

_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TIME = re.compile(r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d)?")
_BARE_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")
_FRACTION = re.compile(r"(?:(\d{1,9}) )?(\d{1,9}/[1-9]\d{0,8})")
_PARTS = ("year", "month", "day", "hour", "minute", "second")
_DEFAULTS = (datetime.datetime(2000, 1, 1, 0, 0, 0), datetime.datetime(2004, 3, 2, 1, 1, 1))
"""They differ in every part, so a part that comes out the same under both was stated."""
_LONGEST = 80
_COMPUTED_DECIMALS = 6
"""A number with more is the result of a formula, and may be rounded."""


def is_a_moment(reference: str) -> bool:
    """Whether it is a date, a time of day or both, in ISO form."""
    date, _, time = reference.partition(" ")
    if _DATE.fullmatch(date):
        return not time or bool(_TIME.fullmatch(time))
    return bool(_TIME.fullmatch(reference))


def states_the_same(reply: str, reference: str) -> bool:
    reply = reply.strip().strip("*").removesuffix(".")
    if len(reply) > _LONGEST:
        return False
    if is_a_moment(reference):
        wanted = _parts_in(reference, day_first=False)
        return wanted is not None and any(_is_the_moment(stated, wanted) for stated in _moments(reply))
    return bool(_BARE_NUMBER.fullmatch(reference)) and _is_the_amount(reply, Decimal(reference))


def _moments(reply: str) -> Iterator[dict[str, int]]:
    """03/04/2024 may be in March or in April. A date that opens with its year is read in one way only."""
    opens_with_year = re.search(r"\d{4}[-/.]\d", reply)
    for day_first in [False] if opens_with_year else [False, True]:
        parts = _parts_in(reply, day_first)
        if parts is not None:
            yield parts


def _parts_in(text: str, day_first: bool) -> dict[str, int] | None:
    """Returns the parts of a date or a time that the text states, or None if it is neither."""
    try:
        one, other = (parser.parse(text, default=at, dayfirst=day_first, ignoretz=True) for at in _DEFAULTS)
    except (ValueError, ArithmeticError):
        return None
    return {part: getattr(one, part) for part in _PARTS if getattr(one, part) == getattr(other, part)}


def _is_the_moment(stated: dict[str, int], wanted: dict[str, int]) -> bool:
    """A spreadsheet fills in the year of "4 March", and the day of "March 2024", so a reply may leave either out."""
    if any(stated[part] != value for part, value in wanted.items() if part in stated):
        return False
    implied = {part for part in ("minute", "second") if wanted.get(part) == 0}  # as in "3 pm"
    left_out = wanted.keys() - stated.keys() - implied
    return left_out in (set(), {"year"}) or (left_out == {"day"} and wanted["day"] == 1)


def _is_the_amount(reply: str, wanted: Decimal) -> bool:
    """4.5 is $4.50, 0.5 is 50%, and 0.75 is 3/4."""
    if fraction := _FRACTION.fullmatch(reply):
        value = int(fraction[1] or 0) + Fraction(fraction[2])
        return abs(value - Fraction(wanted)) < 10**-_COMPUTED_DECIMALS
    amount = amount_of(reply)
    if amount is None or re.fullmatch(r"\D*[1-9]\d{0,2}\.\d{3}\D*", reply):  # which may be thousands
        return False
    stated = amount.number.scaleb(-2) if amount.unit == "%" else amount.number
    if _decimals(wanted) > _COMPUTED_DECIMALS and _decimals(stated) >= 2:
        half_of_last_place = Decimal(5).scaleb(-_decimals(stated) - 1)
        return abs(stated - wanted) <= half_of_last_place
    return stated == wanted


def _decimals(number: Decimal) -> int:
    return -int(number.as_tuple().exponent)


def members_of(reference: str) -> str:
    """Returns what stands between the braces of a set such as "{dent, rust}", or "" for any other answer."""
    found = re.fullmatch(r"\{([^{}:]+,[^{}:]+)\}", reference)
    return found[1].strip() if found else ""
