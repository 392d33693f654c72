"""The errors that a command shows as one message, without a traceback."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

M = TypeVar("M", bound=BaseModel)


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class CapReached(UserError):
    """The next calls would pass a limit on calls, tokens or money. Its argument is that limit's key."""

    def __str__(self) -> str:
        return f"{self.args[0]} is used up. Raise it to go on."


def explained(error: ValidationError, section: str = "") -> str:
    """Writes one line for each bad key. Values are left out where they may be secrets."""
    return "\n".join(_line_for(problem, section) for problem in error.errors())


def _line_for(problem: Mapping[str, Any], section: str) -> str:
    key = ".".join(str(part) for part in (section, *problem["loc"]) if part != "")
    if problem["type"] == "extra_forbidden":
        return f"Unknown key {key}. Remove it, or check its spelling."
    if problem["type"] == "missing" or problem["input"] is None:
        return f"{key} is missing. Give it a value."
    cause = problem["msg"].removeprefix("Value error, ")
    if not key:
        return f"{cause}."
    may_be_secret = key.endswith(("key_env", "url"))
    if may_be_secret:
        return f"{key}: {cause}."
    return f"{key}={problem['input']!s:.60}: {cause}."


def validated(kind: type[M], content: Any, section: str = "") -> M:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise UserError(explained(error, section)) from None
