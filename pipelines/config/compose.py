"""Composes the configuration of a command or a Python call with Hydra, and turns what is wrong into one message."""

import difflib
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, InstantiationException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from evaluate.errors import UserError, explained, validated

S = TypeVar("S", bound=BaseModel)

_LITERAL = re.compile(
    r"instruction|image|experience|adapter|predictions|baseline|start|lessons|capture|host|key_env|abstain\.reply|run|to|output_dir|cache_dir|mlflow\.\w+|ray\.address"
    r"|task\.(rubric|regions|tag_file|connectivity|views)|data\.(path|images|instruction|ambiguous|sheet|encoding|columns\.\w+)"
    r"|prompt\.(system|template)|(\w+|task\.generator)\.(name|revision|base_url|api_version|api_key_env)"
)
"""Keys whose values are text or paths. They bypass Hydra, which would trip on a comma and expand `${...}`."""
MODEL_ROLES = ("student", "teacher", "judge", "disambiguator", "decider")
_OPEN = r"data\.columns\.|arms\.|task\.segmenter\.|\w+(\.generator)?\.extra_body\b"
"""Below these, the keys are the user's own."""
_COMPOSING = threading.RLock()
_GROUPS = (*MODEL_ROLES, "task", "method", "experiment")
_WHOLE = ("columns", "extra_body", "arms", "segmenter")
"""Keys whose value is a dict with names of the user's own."""


@dataclass(frozen=True, slots=True)
class Config:
    values: dict[str, Any]
    given: frozenset[str]
    """The keys that the user set."""
    folder: str | None
    command: str
    overrides: tuple[str, ...]
    assigned: Mapping[str, Any] = field(default_factory=dict)
    """The values that came from a Python call."""

    def checked(self, settings: type[S]) -> S:
        return validated(settings, self.values)

    def described(self) -> dict[str, Any]:
        """A JSON value for each dotted key, with objects by their class and their settings."""
        return dict(flattened(_described(self.values)))

    def choosing(self, group: str, name: str) -> "Config":
        """As if the user had chosen that option too."""
        return compose(self.command, [f"{group}={name}", *self.overrides], self.folder, self.assigned)

    def option(self, group: str, name: str) -> dict[str, Any]:
        """One file of a config group."""
        return deepcopy(_option(group, name, tuple(_search_path(self.folder))))


def compose(
    command: str, overrides: Sequence[str], folder: str | None = None, assigned: Mapping[str, Any] | None = None
) -> Config:
    """`overrides` are as typed, and `assigned` holds values for dotted keys."""
    if odd := [override for override in overrides if "=" not in override]:
        raise UserError(f"{odd[0]!r} is not key=value. Put quotes around a value that has spaces.")
    literal: dict[str, Any] = {}
    given, parsed = set(assigned or ()), []
    for key, _, value in (override.partition("=") for override in overrides):
        # The plus that Hydra wants before a new key is allowed, and not needed, for these.
        key = re.sub(r"^\++(?=experiment$|data\.columns|task\.segmenter\.|(disambiguator|decider)$)", "", key)
        given.add(key.lstrip("+"))
        if _LITERAL.fullmatch(key):
            literal[key] = _unquoted(value)
        elif key in MODEL_ROLES[2:]:  # they choose from the student's options
            parsed.append(f"student@{key}={value}")
        else:
            parsed.append(f"++{key}={value}" if re.match(rf"data\.columns$|{_OPEN}", key) else f"{key}={value}")
    with _hydra():
        try:
            values = _composed(command, [*_search_path(folder), *parsed])
        except MissingConfigException as error:
            known = f" Choose from: {', '.join(error.options)}." if error.options else ""
            raise UserError(f"There is no {error.missing_cfg_file}.{known}") from None
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            if unknown := re.match(r"Could not override '([^']+)'", str(error)):
                raise _unknown_key(unknown[1], _composed(command, [])) from None
            raise UserError(f"{' '.join(parsed)} cannot be read: {str(error).splitlines()[0]}") from None
    for key, one in (literal | dict(assigned or {})).items():
        _assign(command, values, key, one)
    return Config(values, frozenset(given), folder, command, tuple(overrides), assigned or {})


def _assign(command: str, values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    section = values
    for name in sections:
        section = section.get(name) if isinstance(section, dict) else None  # type: ignore[assignment]
    may_be_new = re.match(_OPEN, key) or key == "disambiguator" or (key, command) == ("decider", "evaluate")
    if not isinstance(section, dict) or (last not in section and not may_be_new):
        raise _unknown_key(key, values)
    section[last] = value if key in ("instruction", "abstain.reply") else _plain(value)


def _plain(value: Any) -> Any:
    """No shell expands ~ in Python, and not every shell does after an equals sign."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return os.path.expanduser(value) if isinstance(value, str) and value.startswith("~/") else value


def listed(value: Any) -> list[Any]:
    """One path or object, or [several,of,them]."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]") and not os.path.exists(value):
        return [_plain(one.strip().strip("'\"")) for one in value[1:-1].split(",") if one.strip()]
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def build(key: str, values: Any, **more: Any) -> Any:
    """The object that a section's `_target_` names, with those of the sections inside it. An object stays as it is."""
    if not isinstance(values, dict):
        return values
    arguments = {name: value for name, value in values.items() if name != "_target_"}
    inner = {name: one for name, one in arguments.items() if isinstance(one, dict) and one.get("_target_")}
    arguments |= {name: build(f"{key}.{name}", one) for name, one in inner.items()} | more
    try:
        target = hydra.utils.get_object(values["_target_"])
    except (KeyError, ImportError, ValueError, InstantiationException) as error:
        raise UserError(f"{key}._target_ cannot be imported: {str(error).splitlines()[0]}") from None
    try:
        return target(**arguments)
    except ValidationError as error:
        raise UserError(explained(error, key)) from None
    except TypeError as error:
        raise UserError(f"{key}: {error}. Check its keys.") from None


@contextmanager
def _hydra() -> Iterator[None]:
    """Hydra has one global state, which the caller's own application may be using."""
    with _COMPOSING:
        theirs = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with hydra.initialize_config_module("conf", version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = theirs


def _search_path(folder: str | None) -> list[str]:
    if folder and not Path(folder).is_dir():
        raise UserError(f"--config-dir {folder} is not a folder. Check the path.")
    return [f"hydra.searchpath=['file://{Path(folder).resolve()}']"] if folder else []


@cache
def _option(group: str, name: str, search_path: tuple[str, ...]) -> dict[str, Any]:
    """Hydra takes a tenth of a second for each."""
    with _hydra():
        loader = GlobalHydra.instance().config_loader()
        known = loader.get_group_options(group, config_name="option", overrides=[*search_path])
        if name not in known:
            raise UserError(f"There is no {group} {name!r}. Choose from: {', '.join(known)}.")
        return dict(_composed("option", [*search_path, f"+{group}={name}"])[group])


def _composed(name: str, overrides: list[str]) -> Any:
    return OmegaConf.to_container(hydra.compose(name, overrides), resolve=True)


def _unquoted(value: str) -> str | None:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" and value[0] not in value[1:-1]:
        return value[1:-1]
    return None if value == "null" else value


def flattened(values: dict[str, Any], prefix: str = "", keep_empty: bool = False) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and (value or not keep_empty):
            yield from flattened(value, f"{prefix}{name}.", keep_empty)
        else:
            yield prefix + name, value


def _described(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _described(one) for name, one in value.items()}
    if isinstance(value, list):
        return [_described(one) for one in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "content_hash"):
        return value.content_hash()
    name = getattr(value, "__name__", type(value).__name__)
    if isinstance(value, BaseModel):
        return {"class": name, **value.model_dump(mode="json", fallback=lambda one: type(one).__name__)}
    return {"class": name, **_described(value.info().identity)} if hasattr(value, "info") else name


def _unknown_key(key: str, values: dict[str, Any]) -> UserError:
    if key.startswith("task."):
        return UserError(f"Unknown key {key}. Name its task too, such as task=ris; with that, --help lists the keys.")
    close = difflib.get_close_matches(key, [*dict(flattened(values)), *values], 1)
    return UserError(f"Unknown key {key}. {f'Did you mean {close[0]}? ' if close else ''}--help lists the keys.")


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
        yield key, value
