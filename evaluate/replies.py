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


def json_object(reply: str) -> dict[str, Any] | None:
    """The reply as an object, also from inside a code fence. None if it is no such thing."""
    try:
        found = json.loads(re.sub(r"\A```\w*|```\Z", "", reply.strip()))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def object_in(reply: str) -> dict[str, Any] | None:
    """The JSON object in a reply, wherever it stands: alone, in a fence, or beside a sentence. Of several, the last."""
    found, end = None, 0
    for opening in islice(_OPENS_AN_OBJECT.finditer(reply), _MOST_OPENINGS):
        if opening.start() >= end:
            with suppress(ValueError, RecursionError):  # then this brace is part of a sentence
                found, end = json.JSONDecoder().raw_decode(reply, opening.start())
    return found or json_object(reply)


def list_in(reply: str) -> list[Any] | None:
    """The JSON list from a reply's first square bracket on."""
    try:
        found: list[Any] = json.JSONDecoder().raw_decode(reply, reply.index("["))[0]
    except (ValueError, RecursionError):
        return None
    return found


def fields_of(reply: str) -> dict[str, str]:
    """Each field's value as text, and null as "". A nested one is named as in `result.colour`."""

    def flat(content: dict[str, Any], prefix: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, value in content.items():
            if isinstance(value, dict):
                found |= flat(value, f"{prefix}{name}.")
            else:
                parts = value if isinstance(value, list) else [] if value is None else [value]
                found[prefix + name] = ", ".join(one if isinstance(one, str) else json.dumps(one) for one in parts)
        return found

    return flat(object_in(reply) or {}, "")


def answer_in(reply: str, field: str | None) -> str:
    """Without a field, the whole reply. With one, "" for a reply that lacks it, which the application could not use."""
    return fields_of(reply).get(field, "") if field else reply


def with_answer(reply: str, field: str | None, answer: str) -> str:
    """The reply with another answer, and its other fields as they were."""
    if not field:
        return answer
    content = inner = object_in(reply) or {}
    *outer, last = [field] if field in content else field.split(".")
    for name in outer:
        inner[name] = inner[name] if isinstance(inner.get(name), dict) else {}
        inner = inner[name]
    inner[last] = answer
    return json.dumps(content, ensure_ascii=False)


def stated_confidence(reply: str) -> str:
    """What the reply itself says of its confidence, in a field that is named for that, or ""."""
    return next((value for name, value in fields_of(reply).items() if _CONFIDENCE.search(name)), "")


def likeliest_field(reply: str) -> str | None:
    """The field that is named as an answer, or else the first that is no comment on one. None for prose."""
    names = list(fields_of(reply)) if json_object(reply) else []
    named = [name for name in names if re.search(r"(?i)(^|[._])(answer|result)$", name)]
    others = [name for name in names if not re.search(f"{_CONFIDENCE.pattern}|reason|expla|thought|rationale", name)]
    return next(iter(named or others or names), None)


def field_logprobs(tokens: Sequence[tuple[str, float]]) -> dict[str, float]:
    """For a reply in JSON, the sum over the tokens of each value, by its field's own name. Braces count for none."""
    text, found = "".join(token for token, _ in tokens), {}
    ends = list(accumulate(len(token) for token, _ in tokens))
    for field in _FIELD.finditer(text) if json_object(text[text.find("{") : text.rfind("}") + 1]) else ():
        start, end = field.span(field.lastindex or 0)
        spans = zip(tokens, ends, strict=True)
        found[field[1]] = sum(logprob for (token, logprob), at in spans if at > start and at - len(token) < end)
    return found
