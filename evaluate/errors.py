"""The errors that a command shows as one message, without a traceback."""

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
    """One line for each bad key. Values are left out where they may be secrets."""
    lines = []
    for problem in error.errors():
        key = ".".join(str(part) for part in (section, *problem["loc"]) if part != "")
        if problem["type"] == "extra_forbidden":
            lines.append(f"Unknown key {key}. Remove it, or check its spelling.")
        elif problem["type"] == "missing" or problem["input"] is None:
            lines.append(f"{key} is missing. Give it a value.")
        else:
            shown = f"={problem['input']!s:.60}" if key and not key.endswith(("key_env", "url")) else ""
            lines.append(f"{key}{shown}: {problem['msg'].removeprefix('Value error, ')}.".removeprefix(": "))
    return "\n".join(lines)


def validated(kind: type[M], content: Any, section: str = "") -> M:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise UserError(explained(error, section)) from None
