"""Keeps the names that a release had working."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T")


def released_names(**now: str) -> Callable[[type[T]], type[T]]:
    """For a class: each released name still works as an attribute, and as a keyword of the constructor."""

    def decorate(cls: Any) -> Any:
        construct = cls.__init__

        @functools.wraps(construct)
        def with_released_keywords(self: Any, *values: Any, **keywords: Any) -> None:
            for old in now.keys() & keywords.keys():
                keywords[now[old]] = keywords.pop(old)
            construct(self, *values, **keywords)

        cls.__init__ = with_released_keywords
        for old, new in now.items():
            setattr(cls, old, property(attrgetter(new)))
        return cls

    return decorate
