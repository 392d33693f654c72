"""A command's configuration from the arguments of a Python call. Their values never pass through Hydra."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from pipelines.config.compose import MODEL_ROLES, Config, compose

_GROUPS = (*MODEL_ROLES, "task", "method", "experiment")
_WHOLE = ("columns", "extra_body", "arms", "segmenter")
"""Keys whose value is a dict with names of the user's own."""


def from_arguments(command: str, keys: Mapping[str, Any]) -> Config:
    """A group such as `student` takes an option's name, a dict of its keys, or an object."""
    chosen: dict[str, str] = {}
    assigned: dict[str, Any] = {}
    for key, value in keys.items():
        if key in _GROUPS and isinstance(value, str):
            chosen[key] = value
        elif key not in _GROUPS or value is not None:
            assigned |= dict(_dotted(key, value))
    for role in MODEL_ROLES:
        if f"{role}.base_url" in assigned:
            chosen.setdefault(role, "openai")
        elif any(key.startswith(f"{role}.") for key in assigned):
            chosen.setdefault(role, "smolvlm_500m")
    return compose(command, [f"{group}={option}" for group, option in chosen.items()], assigned=assigned)


def _dotted(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and "_target_" not in value and not key.endswith(_WHOLE):
        for name, inner in value.items():
            yield from _dotted(f"{key}.{name}", inner)
    else:
        yield key, _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
