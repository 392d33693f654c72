"""Adds up the `usage` of all the calls behind one response."""

from collections.abc import Sequence
from typing import Any

from pipelines.proxy import responses
from pipelines.proxy.responses import Json
from pipelines.proxy.student import Call


def total_usage(own: Any, calls: Sequence[Call], for_responses: bool, already_in: Any = None) -> Any:
    """Adds the usage of the calls to a response's `own`.

    `for_responses` says that the client uses /v1/responses, where the counts have other names. If the response is that
    of one of the calls, `already_in` is that call's very usage, so that it does not count twice.
    """
    total = own
    for call in calls:
        body = call.response.body if call.response else {}
        usage = body.get("usage")
        if not isinstance(usage, dict) or usage is already_in:
            continue
        usage = _with_total_tokens(usage)
        if for_responses and "output" not in body:  # a chat completion has stood in
            usage = responses.usage_of(usage)
        if isinstance(total, dict):
            total = _with_total_tokens(total)
        total = _added(total, usage)
    return total


def _added(first: Any, second: Any) -> Any:
    """Sums counts at any depth, so that details such as cached_tokens cover all calls too."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: _added(first.get(name), second.get(name)) for name in first | second}
    if type(first) in (int, float) and type(second) in (int, float):
        return first + second
    return second if first is None else first


def _with_total_tokens(usage: Json) -> Json:
    tokens = (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    return usage | {"total_tokens": usage.get("total_tokens") or tokens}
