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

MODEL_ROLES = ("student", "teacher", "judge", "disambiguator", "decider")
_GROUPS = (*MODEL_ROLES, "task", "method", "experiment")
_WITHOUT_OWN_OPTIONS = ("judge", "disambiguator", "decider")
"""These roles have no folder in conf/, and choose from the student's options."""
_LITERAL = re.compile(
    r"""
    instruction | image | experience | adapter | predictions | baseline | start | lessons
    | capture | host | key_env | run | to | output_dir | cache_dir
    | abstain\.reply | mlflow\.\w+ | ray\.address | prompt\.(system|template)
    | task\.(rubric|regions|tag_file|connectivity|views)
    | data\.(path|images|instruction|ambiguous|sheet|encoding|columns\.\w+)
    | (\w+|task\.generator)\.(name|revision|base_url|api_version|api_key_env)
    """,
    re.VERBOSE,
)
"""Keys whose values are text or paths. They bypass Hydra, which would trip on a comma and expand `${...}`."""
_OPEN = re.compile(r"data\.columns\.|arms\.|task\.segmenter\.|\w+(\.generator)?\.extra_body\b")
"""Below these, the keys are the user's own."""
_NEEDLESS_PLUS = re.compile(r"^\++(?=experiment$|data\.columns|task\.segmenter\.|(disambiguator|decider)$)")
"""Hydra wants a plus before a new key. For these keys it is allowed, and not needed."""
_FREE_TEXT = ("instruction", "abstain.reply")
"""Keys whose text is never a path, even if it starts with ~/."""
_COMPOSING = threading.RLock()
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
        """Returns a JSON value for each dotted key. An object is described by its class and its settings."""
        return dict(flattened(_described(self.values)))

    def choosing(self, group: str, name: str) -> "Config":
        """Returns the configuration as it would be if the user had chosen that option too."""
        return compose(self.command, [f"{group}={name}", *self.overrides], self.folder, self.assigned)

    def option(self, group: str, name: str) -> dict[str, Any]:
        """Returns the content of one file of a config group."""
        return deepcopy(_option(group, name, tuple(_search_path(self.folder))))


@dataclass(frozen=True, slots=True)
class _Override:
    """One key=value, as the user typed it."""

    key: str
    value: str

    @classmethod
    def read(cls, text: str) -> "_Override":
        if "=" not in text:
            raise UserError(f"{text!r} is not key=value. Put quotes around a value that has spaces.")
        key, _, value = text.partition("=")
        return cls(_NEEDLESS_PLUS.sub("", key), value)

    @property
    def is_literal(self) -> bool:
        return bool(_LITERAL.fullmatch(self.key))

    def for_hydra(self) -> str:
        if self.key in _WITHOUT_OWN_OPTIONS:
            return f"student@{self.key}={self.value}"
        if self.key == "data.columns" or _OPEN.match(self.key):
            return f"++{self.key}={self.value}"
        return f"{self.key}={self.value}"


def compose(
    command: str, overrides: Sequence[str], folder: str | None = None, assigned: Mapping[str, Any] | None = None
) -> Config:
    """`overrides` are as typed, and `assigned` holds values for dotted keys."""
    assigned = assigned or {}
    typed = [_Override.read(text) for text in overrides]
    values = _from_hydra(command, [one.for_hydra() for one in typed if not one.is_literal], folder)
    literal = {one.key: _unquoted(one.value) for one in typed if one.is_literal}
    for key, value in {**literal, **assigned}.items():
        _assign(command, values, key, value)
    given = frozenset(assigned) | {one.key.lstrip("+") for one in typed}
    return Config(values, given, folder, command, tuple(overrides), assigned)


def _from_hydra(command: str, overrides: list[str], folder: str | None) -> dict[str, Any]:
    with _hydra():
        try:
            return _composed(command, [*_search_path(folder), *overrides])
        except MissingConfigException as error:
            known = f" Choose from: {', '.join(error.options)}." if error.options else ""
            raise UserError(f"There is no {error.missing_cfg_file}.{known}") from None
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            if unknown := re.match(r"Could not override '([^']+)'", str(error)):
                raise _unknown_key(unknown[1], _composed(command, [])) from None
            raise UserError(f"{' '.join(overrides)} cannot be read: {str(error).splitlines()[0]}") from None


def _assign(command: str, values: dict[str, Any], key: str, value: Any) -> None:
    *path, name = key.split(".")
    section: Any = values
    for part in path:
        section = section.get(part) if isinstance(section, dict) else None
    if not isinstance(section, dict) or (name not in section and not _may_be_new(command, key)):
        raise _unknown_key(key, values)
    section[name] = value if key in _FREE_TEXT else _plain(value)


def _may_be_new(command: str, key: str) -> bool:
    if key == "decider":
        return command == "evaluate"
    return key == "disambiguator" or bool(_OPEN.match(key))


def _plain(value: Any) -> Any:
    """Turns paths into text, and expands ~. No shell does that in Python, and not every one after an equals sign."""
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and value.startswith("~/"):
        return os.path.expanduser(value)
    return value


def listed(value: Any) -> list[Any]:
    """Makes a list of a value that is None, one path or object, a list, or text such as [several,of,them]."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]") and not os.path.exists(value):
        return [_plain(one.strip().strip("'\"")) for one in value[1:-1].split(",") if one.strip()]
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def build(key: str, values: Any, **more: Any) -> Any:
    """Makes the object that a section's `_target_` names, and those inside it. An object is returned as it is."""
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
    """This is cached, since Hydra takes a tenth of a second for each option."""
    with _hydra():
        loader = GlobalHydra.instance().config_loader()
        known = loader.get_group_options(group, config_name="option", overrides=[*search_path])
        if name not in known:
            raise UserError(f"There is no {group} {name!r}. Choose from: {', '.join(known)}.")
        return dict(_composed("option", [*search_path, f"+{group}={name}"])[group])


def _composed(name: str, overrides: list[str]) -> Any:
    return OmegaConf.to_container(hydra.compose(name, overrides), resolve=True)


def _unquoted(value: str) -> str | None:
    """Removes quotes that enclose the whole value. An unquoted null is None."""
    for quote in "'\"":
        if value.startswith(quote) and value.endswith(quote) and value.count(quote) == 2:
            return value[1:-1]
    return None if value == "null" else value


def flattened(values: dict[str, Any], prefix: str = "", keep_empty: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields each dotted key with its value. With `keep_empty`, an empty dict counts as a value."""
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
    if hasattr(value, "info"):
        return {"class": name, **_described(value.info().identity)}
    return name


def _unknown_key(key: str, values: dict[str, Any]) -> UserError:
    if key.startswith("task."):
        return UserError(f"Unknown key {key}. Name its task too, such as task=ris; with that, --help lists the keys.")
    known = [*dict(flattened(values)), *values]
    close = difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return UserError(f"Unknown key {key}. {hint}--help lists the keys.")


def from_arguments(command: str, keys: Mapping[str, Any]) -> Config:
    """Composes from a Python call. A group such as `student` takes an option's name, a dict of keys, or an object."""
    chosen: dict[str, str] = {}
    assigned: dict[str, Any] = {}
    for key, value in keys.items():
        if key in _GROUPS and isinstance(value, str):
            chosen[key] = value
        elif key not in _GROUPS or value is not None:
            assigned |= dict(_dotted(key, value))
    for role in MODEL_ROLES:  # a model that is given by its keys alone needs an option that has those keys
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
