"""Replies that are a JSON object, of which one field is the answer."""

import json
import re
from typing import Any


def json_object(reply: str) -> dict[str, Any] | None:
    """The reply as an object, also from inside a code fence. None if it is no such thing."""
    try:
        found = json.loads(re.sub(r"\A```\w*|```\Z", "", reply.strip()))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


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

    return flat(json_object(reply) or {}, "")


def answer_in(reply: str, field: str | None) -> str:
    """Without a field, the whole reply. With one, "" for a reply that lacks it, which the application could not use."""
    return fields_of(reply).get(field, "") if field else reply


def with_answer(reply: str, field: str | None, answer: str) -> str:
    """The reply with another answer, and its other fields as they were."""
    if not field:
        return answer
    content = inner = json_object(reply) or {}
    *outer, last = [field] if field in content else field.split(".")
    for name in outer:
        inner[name] = inner[name] if isinstance(inner.get(name), dict) else {}
        inner = inner[name]
    inner[last] = answer
    return json.dumps(content, ensure_ascii=False)


def stated_confidence(reply: str) -> str:
    """What the reply itself says of its confidence, in a field that is named for that, or ""."""
    return next((value for name, value in fields_of(reply).items() if re.search("(?i)confiden|certain", name)), "")
