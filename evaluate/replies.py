"""Reads the JSON in a model's reply, and changes the answer in it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

_STRING = r'"((?:[^"\\]|\\.)*)"'
_FIELD = re.compile(rf"{_STRING}\s*:\s*(?:{_STRING}|\[([^\[\]{{}}]*)\]|([\w.+-]+))")
_OPENS_AN_OBJECT = re.compile(r'\{\s*"')
_MOST_OPENINGS = 1000
"""Each may be read to the end of the reply, so a reply of nothing but braces would take quadratic time."""
_CONFIDENCE = re.compile("(?i)confiden|certain")
_COMMENTARY = re.compile(f"{_CONFIDENCE.pattern}|reason|expla|thought|rationale")
_NAMED_AS_ANSWER = re.compile(r"(?i)(^|[._])(answer|result)$")


def json_object(reply: str) -> dict[str, Any] | None:
    """Parses the whole reply as an object, also from inside a code fence. Returns None if it is no such thing."""
    try:
        found = json.loads(re.sub(r"\A```\w*|```\Z", "", reply.strip()))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def object_in(reply: str) -> dict[str, Any] | None:
    """Finds the last JSON object in a reply, wherever it stands: alone, in a fence, or beside a sentence."""
    found = None
    end = 0
    for opening in islice(_OPENS_AN_OBJECT.finditer(reply), _MOST_OPENINGS):
        if opening.start() >= end:
            with suppress(ValueError, RecursionError):  # then this brace is part of a sentence
                found, end = json.JSONDecoder().raw_decode(reply, opening.start())
    return found or json_object(reply)


def list_in(reply: str) -> list[Any] | None:
    """Parses the JSON list that starts at a reply's first square bracket. Returns None if none does."""
    try:
        found: list[Any] = json.JSONDecoder().raw_decode(reply, reply.index("["))[0]
    except (ValueError, RecursionError):
        return None
    return found


def fields_of(reply: str) -> dict[str, str]:
    """Returns each field's value as text, and null as "". A nested field is named as in `result.colour`."""
    return _flattened(object_in(reply) or {}, prefix="")


def _flattened(content: dict[str, Any], prefix: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in content.items():
        if isinstance(value, dict):
            found |= _flattened(value, f"{prefix}{name}.")
        else:
            found[prefix + name] = _as_text(value)
    return found


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    parts = value if isinstance(value, list) else [value]
    return ", ".join(part if isinstance(part, str) else json.dumps(part) for part in parts)


def answer_in(reply: str, field: str | None) -> str:
    """Returns the field's value, or without a field the whole reply.

    A reply that lacks the field gives "", since the application could not use it.
    """
    return fields_of(reply).get(field, "") if field else reply


def with_answer(reply: str, field: str | None, answer: str) -> str:
    """Returns the reply with another answer, and its other fields as they were."""
    if not field:
        return answer
    content = object_in(reply) or {}
    path = [field] if field in content else field.split(".")
    inner = content
    for name in path[:-1]:
        if not isinstance(inner.get(name), dict):
            inner[name] = {}
        inner = inner[name]
    inner[path[-1]] = answer
    return json.dumps(content, ensure_ascii=False)


def stated_confidence(reply: str) -> str:
    """Returns what the reply itself says of its confidence, in a field that is named for that, or ""."""
    return next((value for name, value in fields_of(reply).items() if _CONFIDENCE.search(name)), "")


def likeliest_field(reply: str) -> str | None:
    """Picks the field that is named as an answer, or else the first that is no comment on one. Prose has none."""
    if not json_object(reply):
        return None
    names = list(fields_of(reply))
    answers = [name for name in names if _NAMED_AS_ANSWER.search(name)]
    without_commentary = [name for name in names if not _COMMENTARY.search(name)]
    return next(iter(answers or without_commentary or names), None)


def field_logprobs(tokens: Sequence[tuple[str, float]]) -> dict[str, float]:
    """Sums the log-probabilities of each value's tokens in a JSON reply, by its field's own name.

    Braces count for no field. `tokens` has each token's text with its log-probability.
    """
    text = "".join(token for token, _ in tokens)
    between_braces = text[text.find("{") : text.rfind("}") + 1]
    if not json_object(between_braces):
        return {}
    token_ends = list(accumulate(len(token) for token, _ in tokens))
    found = {}
    for field in _FIELD.finditer(text):
        value_start, value_end = field.span(field.lastindex or 0)
        found[field[1]] = sum(
            logprob
            for (token, logprob), token_end in zip(tokens, token_ends, strict=True)
            if token_end > value_start and token_end - len(token) < value_end
        )
    return found
