"""The keys in a command's `--help`. Each is explained by the comment beside it in conf/."""

import json
import re
import textwrap
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from pipelines.config.compose import MODEL_ROLES, Config, flattened

_YAML_LINE = re.compile(r"(?P<indent> *)(?P<choice>- )?(?:\w+@)?(?P<name>\w+):.*?(?: # (?P<meaning>.*))?")
_BASE_FILE = re.compile(r"(?m)^  - ([a-z]+)\s*(?:#.*)?$")
"""An entry in a file's `defaults` that names another whole file."""
_COLUMN = 40
_WIDTH = 110
_INDENT = " " * 6


def explained_keys(config: Config) -> str:
    """Returns a line for each key. Of the models, only the first has its keys listed."""
    meanings = _meanings(config)
    roles = [role for role in MODEL_ROLES if role in config.values or role in meanings]
    values = dict.fromkeys(roles) | config.values
    if "experiment" in meanings:
        values.setdefault("experiment", None)
    lines = []
    for name, value in values.items():
        if name in roles[1:]:
            lines.append(f"{_line(name, 'OPTION', meanings.get(name))}; options and keys as for {roles[0]}")
        elif name in roles:
            lines += _model_lines(name, value, config, meanings)
        elif _is_a_group(name, value):
            lines += _group_lines(name, name, value, meanings)
        else:
            lines += [_line(key, one, meanings.get(key)) for key, one in flattened({name: value}, keep_empty=True)]
    return "\n".join(lines)


def _is_a_group(name: str, value: Any) -> bool:
    """In `export`, task is a mere name, though conf/ has a folder for it."""
    if name == "task":
        return isinstance(value, dict)
    return _folder(name).is_dir()


def _line(key: str, value: Any, meaning: str | None) -> str:
    setting = f"{key}={value if isinstance(value, str) else json.dumps(value)}"
    return f"  {setting:{_COLUMN}}  {meaning or ''}".rstrip()


def _group_lines(name: str, group: str, chosen: dict[str, Any] | None, meanings: dict[str, str]) -> list[str]:
    """Lists the options that the key `name` has in the folder `group`, and then the keys of the chosen one."""
    options = ", ".join(sorted(file.stem for file in _folder(group).glob("*.yaml")))
    lines = [_line(name, "OPTION", meanings.get(name))]
    lines += textwrap.wrap(f"one of: {options}", _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
    for key, value in flattened(chosen or {}, keep_empty=True):
        if not key.endswith("_target_"):
            lines.append(_line(f"{name}.{key}", value, meanings.get(f"{group}.{key}")))
    return lines


def _model_lines(role: str, chosen: dict[str, Any] | None, config: Config, meanings: dict[str, str]) -> list[str]:
    """An endpoint's keys are listed even where a local model is chosen."""
    lines = _group_lines(role, "student", chosen, meanings)
    if "base_url" not in (chosen or {}):
        lines.append(f"{_INDENT}for an endpoint, such as openai or vllm:")
        for key, value in config.option("student", "openai").items():
            if key not in ("_target_", "name"):
                lines.append(_line(f"{role}.{key}", value, meanings.get(f"hosted.{key}")))
    return lines


def _folder(name: str = "") -> Path:
    return Path(str(resources.files("conf")), name)


def _meanings(config: Config) -> dict[str, str]:
    """Returns the comment on each dotted key. The command's own file has the last word."""
    meanings: dict[str, str] = {}
    for file in _folder("task").glob("*.yaml"):
        meanings |= _comments(file, "task.")
    model = config.values.get("student") or config.values.get("teacher") or {}
    model_file = "openai.yaml" if "base_url" in model else "hf.yaml"
    meanings |= _comments(_folder("student") / model_file, "student.")
    meanings |= _comments(_folder("student") / "openai.yaml", "hosted.")
    for file in _files(config.command):
        meanings |= _comments(file)
    return meanings


def _files(name: str) -> Iterator[Path]:
    """Yields a config file, after those that it builds on."""
    file = _folder() / f"{name}.yaml"
    for base in _BASE_FILE.findall(file.read_text(encoding="utf-8")):
        yield from _files(base)
    yield file


def _comments(file: Path, prefix: str = "") -> dict[str, str]:
    """A YAML parser drops comments, so the lines are read here. Each level is indented by two spaces."""
    comments = {}
    path: list[str] = []
    for line in file.read_text(encoding="utf-8").splitlines():
        if found := _YAML_LINE.fullmatch(line):
            depth = 0 if found["choice"] else len(found["indent"]) // 2
            path = [*path[:depth], found["name"]]
            if found["meaning"]:
                comments[prefix + ".".join(path)] = found["meaning"]
    return comments
