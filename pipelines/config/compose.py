"""Composes a command's configuration with Hydra, and turns what is wrong with it into one message."""

import difflib
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, InstantiationException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from evaluate.errors import UserError, explained

S = TypeVar("S", bound=BaseModel)

_LITERAL = re.compile(
    r"instruction|image|experience|adapter|predictions|run|to|output_dir|cache_dir|mlflow\.\w+|ray\.address"
    r"|task\.(rubric|regions|tag_file|connectivity|views)|data\.(path|images|ambiguous|sheet|encoding|columns\.\w+)"
    r"|prompt\.(system|template)|(\w+|task\.generator)\.(name|revision|base_url|api_version|api_key_env)"
)
"""Keys whose values are text or paths. They bypass Hydra, which would trip on a comma and expand `${...}`."""
_ROLES = ("judge", "disambiguator", "decider")
"""They choose from the student's options."""


@dataclass(frozen=True, slots=True)
class Config:
    values: dict[str, Any]
    given: frozenset[str]
    """The keys that the user set."""
    folder: str | None
    command: str
    overrides: tuple[str, ...]

    def checked(self, settings: type[S]) -> S:
        try:
            return settings.model_validate(self.values)
        except ValidationError as error:
            raise UserError(explained(error)) from None

    def yaml(self) -> str:
        return yaml.safe_dump(self.values, sort_keys=False, allow_unicode=True)

    def choosing(self, group: str, name: str) -> "Config":
        """As if the user had chosen that option too."""
        return compose(self.command, [f"{group}={name}", *self.overrides], self.folder)

    def option(self, group: str, name: str) -> dict[str, Any]:
        """One file of a config group."""
        with _hydra():
            known = _options(group, self.folder)
            if name not in known:
                raise UserError(f"There is no {group} {name!r}. Choose from: {', '.join(known)}.")
            values: dict[str, Any] = _composed("option", [*_search_path(self.folder), f"+{group}={name}"])[group]
        return values


def compose(command: str, overrides: Sequence[str], folder: str | None = None) -> Config:
    if odd := [override for override in overrides if "=" not in override]:
        raise UserError(f"{odd[0]!r} is not key=value. Put quotes around a value that has spaces.")
    pairs = [(key, value) for key, _, value in (override.partition("=") for override in overrides)]
    # The plus that Hydra wants before a new key is allowed, and not needed, for these.
    pairs = [
        (re.sub(r"^\++(?=experiment$|data\.columns|task\.segmenter\.|(disambiguator|decider)$)", "", k), v)
        for k, v in pairs
    ]
    pairs = [
        (f"++{key}" if re.match(r"data\.columns$|arms\.|task\.segmenter\.", key) else key, value)
        for key, value in pairs
    ]
    literal = {key: _unquoted(value) for key, value in pairs if _LITERAL.fullmatch(key)}
    parsed = [f"{'student@' * (key in _ROLES)}{key}={value}" for key, value in pairs if key not in literal]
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
    for key, value in literal.items():
        if key not in _keys(values) and not (key.startswith("data.columns.") and "data" in values):
            raise _unknown_key(key, values)
        *sections, last = key.split(".")
        functools.reduce(operator.getitem, sections, values)[last] = value
    return Config(values, frozenset(key.lstrip("+") for key, _ in pairs), folder, command, tuple(overrides))


def listed(value: str | list[str] | None) -> list[str]:
    """One path, or [several,paths]."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]") and not Path(value).exists():
        return [one.strip().strip("'\"") for one in value[1:-1].split(",") if one.strip()]
    return [value] if isinstance(value, str) else list(value or [])


def build(key: str, values: dict[str, Any], **more: Any) -> Any:
    """The object that a section's `_target_` names, with those of the sections inside it."""
    arguments = {
        name: build(f"{key}.{name}", value) if isinstance(value, dict) and value.get("_target_") else value
        for name, value in values.items()
        if name != "_target_"
    } | more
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


def _hydra() -> Any:
    return hydra.initialize_config_module("conf", version_base="1.3")


def _search_path(folder: str | None) -> list[str]:
    if folder and not Path(folder).is_dir():
        raise UserError(f"--config-dir {folder} is not a folder. Check the path.")
    return [f"hydra.searchpath=['file://{Path(folder).resolve()}']"] if folder else []


def _options(group: str, folder: str | None) -> list[str]:
    loader = GlobalHydra.instance().config_loader()
    return loader.get_group_options(group, config_name="option", overrides=_search_path(folder))


def _composed(name: str, overrides: list[str]) -> Any:
    return OmegaConf.to_container(hydra.compose(name, overrides), resolve=True)


def _unquoted(value: str) -> str | None:
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" and value[0] not in value[1:-1]:
        return value[1:-1]
    return None if value == "null" else value


def flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _keys(values: dict[str, Any]) -> list[str]:
    return [key for key, _ in flattened(values)]


def _unknown_key(key: str, values: dict[str, Any]) -> UserError:
    if key.startswith("task."):
        return UserError(f"Unknown key {key}. Name its task too, such as task=ris; with that, --help lists the keys.")
    close = difflib.get_close_matches(key, [*_keys(values), *values], 1)
    return UserError(f"Unknown key {key}. {f'Did you mean {close[0]}? ' if close else ''}--help lists the keys.")
