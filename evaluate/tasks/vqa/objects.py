"""The fields of a JSON object, and how a field's value is compared with its reference."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Levenshtein

from evaluate.tasks.vqa import metrics
from evaluate.tasks.vqa.amounts import amount_of, wanted_amount
from evaluate.tasks.vqa.quantities import is_a_moment

Path = tuple[str, ...]
"""The keys that lead to a field, from the outermost."""
TextMetric = Callable[[str, Sequence[str]], float]
NULL = "null"
"""An empty value, as text."""
ABSENT: Any = object()
"""The value of a field whose key is not there."""


def name_of(path: Path) -> str:
    return ".".join(path)


def leaves(content: dict[str, Any], above: Path = ()) -> dict[Path, Any]:
    """Returns each field's value. An object inside gives fields of its own, and a list is one field."""
    found: dict[Path, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict) and value:
            found |= leaves(value, (*above, key))
        else:
            found[*above, key] = value
    return found


def value_at(content: Any, path: Path) -> Any:
    """All fields of an object that is null are null. An object may stand alone in a list."""
    for key in path:
        if isinstance(content, list) and len(content) == 1:
            (content,) = content
        if content is None:
            return None
        if not isinstance(content, dict) or key not in content:
            return ABSENT
        content = content[key]
    return content


def put(content: dict[str, Any], path: Path, value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(content.get(key), dict):
            content[key] = {}
        content = content[key]
    content[path[-1]] = value


def is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    if isinstance(value, list):
        return all(map(is_empty, value))
    return value is None or value is ABSENT or not str(value).strip()


def is_table(value: Any) -> bool:
    """Whether it is a list of objects, such as a receipt's lines."""
    return isinstance(value, list) and any(isinstance(one, dict) for one in value)


def as_text(value: Any) -> str:
    """Writes a value as a person or a model would answer a question about this one field."""
    if is_empty(value):
        return NULL
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list) and all(isinstance(one, str) and "," not in one for one in value):
        return ", ".join(sorted(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def score(given: Any, wanted: Any, text_metric: TextMetric = metrics.accuracy) -> float:
    """Scores one field from 0 to 1. The reference says what sort of value it is."""
    if is_empty(wanted) or is_empty(given):
        return float(is_empty(wanted) and is_empty(given))
    if isinstance(wanted, dict):
        return fmean(score(value_at(given, path), value, text_metric) for path, value in leaves(wanted).items())
    if is_table(wanted):
        return _table_score(given if isinstance(given, list) else [given], wanted, text_metric)
    if isinstance(wanted, list):
        return float(_members(given) == _members(wanted))
    return _single_value_score(given, wanted, text_metric)


def _single_value_score(given: Any, wanted: Any, text_metric: TextMetric) -> float:
    if isinstance(given, list) and len(given) == 1:
        (given,) = given
    if isinstance(given, list | dict):
        return 0.0
    if amount := wanted_amount(wanted):
        stated = amount_of(given) or amount_of(metrics.label_of(as_text(given)))  # which has "two" as 2
        return float(stated is not None and stated.equals(amount))
    if is_a_moment(as_text(wanted)):  # whose form is the user's house rule
        return float(as_text(given).strip() == wanted)
    return text_metric(as_text(given), [as_text(wanted)])


def _members(value: Any) -> Counter[Any]:
    """A label counts once, however often it is named. A number counts each time."""
    members = value if isinstance(value, list) else as_text(value).split(",")
    counts = Counter[Any]()
    for member in members:
        if amount := wanted_amount(member):
            counts[amount.number] += 1
        elif not is_empty(member):
            counts[metrics.label_of(as_text(member))] = 1
    return counts


def _table_score(given: list[Any], wanted: list[Any], text_metric: TextMetric) -> float:
    """Lines are paired so that they agree most, in any order. A missing or an invented line scores 0."""
    from scipy.optimize import linear_sum_assignment

    scores = [[score(line, reference, text_metric) for line in given] for reference in wanted]
    pairs = zip(*linear_sum_assignment(scores, maximize=True), strict=True)
    return float(sum(scores[reference][line] for reference, line in pairs) / max(len(given), len(wanted)))


def edit_distance(given: Any, wanted: Any) -> float:
    """Returns Levenshtein's distance as a share of the longer text. It is 0 for any value that is right."""
    if score(given, wanted) == 1:
        return 0.0
    texts = ["" if is_empty(value) else as_text(value).casefold() for value in (given, wanted)]
    return float(Levenshtein.normalized_distance(*texts))
