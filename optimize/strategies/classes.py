"""Stores a strategy or a part under the name of its class, and finds that class again.

A file never causes an import, so a class of the user's own is found only in a program that has imported it.
"""

import functools
import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any, TypeVar

from pydantic import BaseModel

from evaluate.errors import UserError

M = TypeVar("M", bound=BaseModel)


def stored(value: BaseModel) -> dict[str, Any]:
    kind = type(value)
    origin = {} if is_built_in(kind) else {"module": kind.__module__}
    return {"class": kind.__name__, **origin, **value.model_dump(mode="json")}


def from_stored(content: dict[str, Any], base: type[M]) -> M:
    """Of several classes with the name, it takes that of the stored module, and else the one defined last."""
    _import_built_in()
    name, module = content.get("class"), content.get("module")
    named = [kind for kind in _family(base) if kind.__name__ == name and is_built_in(kind) == (module is None)]
    if not named:
        if module is None:
            raise UserError(f"The experience needs {name}, which this release lacks. Correct it, or upgrade Visual-O1.")
        raise UserError(
            f"The experience needs your own class {name}, which was in {module}. Import that before you load it; "
            "for a command, add --import MODULE."
        )
    kind = ([kind for kind in named if kind.__module__ == module] or named)[-1]
    return kind.model_validate({key: value for key, value in content.items() if key not in ("class", "module")})


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith(f"{__package__}.")


def _family(base: type[M]) -> Iterator[type[M]]:
    yield base
    for kind in base.__subclasses__():
        yield from _family(kind)


@functools.cache
def _import_built_in() -> None:
    for module in pkgutil.walk_packages(import_module(__package__).__path__, f"{__package__}."):
        import_module(module.name)
