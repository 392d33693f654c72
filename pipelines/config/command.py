"""Turns a function of a configuration into a command. In `--help`, each key has the comment beside it in conf/."""

import argparse
import errno
import inspect
import json
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module, resources
from pathlib import Path
from typing import Any

from evaluate.errors import UserError
from pipelines.config.compose import MODEL_ROLES, Config, compose, flattened
from pipelines.report.terminal import say, showing_logs

_LINE = re.compile(r"(?P<indent> *)(?P<choice>- )?(?:\w+@)?(?P<name>\w+):.*?(?: # (?P<meaning>.*))?")
_COLUMN = 40
_OPTIONS = """\
  --config-dir DIR    adds options of your own, such as DIR/task/NAME.yaml
  --import MODULE     imports a module first, for an experience that holds a class of your own"""


def explained_keys(config: Config) -> str:
    """A line for each key. Of the models, only the first has its keys listed."""
    meanings, lines = _meanings(config), []
    roles = [role for role in MODEL_ROLES if role in config.values or role in meanings]

    def add(key: str, value: Any, meaning_of: str) -> None:
        setting = f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        lines.append(f"  {setting:{_COLUMN}}  {meanings.get(meaning_of, '')}".rstrip())

    unchosen = {"experiment": config.values.get("experiment")} if "experiment" in meanings else {}
    for name, value in (dict.fromkeys(roles) | config.values | unchosen).items():
        group = "student" if name in roles else name
        if not _folder(group).is_dir() or (name == "task" and not isinstance(value, dict)):
            for key, one in flattened({name: value}, keep_empty=True):
                add(key, one, key)
            continue
        add(name, "OPTION", name)
        if name in roles[1:]:
            lines[-1] += f"; options and keys as for {roles[0]}"
            continue
        options = ", ".join(sorted(file.stem for file in _folder(group).glob("*.yaml")))
        lines += textwrap.wrap(f"one of: {options}", 110, initial_indent=" " * 6, subsequent_indent=" " * 6)
        own = {key: one for key, one in flattened(value or {}, keep_empty=True) if not key.endswith("_target_")}
        for key, one in own.items():
            add(f"{name}.{key}", one, f"{group}.{key}")
        if group == "student" and "base_url" not in own:
            lines.append("      for an endpoint, such as openai or vllm:")
            for key, one in config.option("student", "openai").items():
                if key not in ("_target_", "name"):
                    add(f"{name}.{key}", one, f"hosted.{key}")
    return "\n".join(lines)


def _folder(name: str = "") -> Path:
    return Path(str(resources.files("conf")), name)


def _meanings(config: Config) -> dict[str, str]:
    """By key. The command's own file has the last word."""
    meanings: dict[str, str] = {}
    for file in _folder("task").glob("*.yaml"):
        meanings |= _commented(file, "task.")
    model = config.values.get("student") or config.values.get("teacher") or {}
    meanings |= _commented(_folder("student") / ("openai.yaml" if "base_url" in model else "hf.yaml"), "student.")
    meanings |= _commented(_folder("student") / "openai.yaml", "hosted.")
    for file in _files(config.command):
        meanings |= _commented(file)
    return meanings


def _files(name: str) -> Iterator[Path]:
    """A config file, after those that it builds on."""
    file = _folder() / f"{name}.yaml"
    for base in re.findall(r"(?m)^  - ([a-z]+)\s*(?:#.*)?$", file.read_text(encoding="utf-8")):
        yield from _files(base)
    yield file


def _commented(file: Path, prefix: str = "") -> dict[str, str]:
    meanings, path = {}, list[str]()
    for line in file.read_text(encoding="utf-8").splitlines():
        if found := _LINE.fullmatch(line):
            depth = 0 if found["choice"] else len(found["indent"]) // 2
            path = [*path[:depth], found["name"]]
            if found["meaning"]:
                meanings[prefix + ".".join(path)] = found["meaning"]
    return meanings


def command(name: str, job: Callable[[Config], None]) -> Callable[..., None]:
    """The job's docstring opens its help."""

    def main(arguments: Sequence[str] | None = None) -> None:
        parser = argparse.ArgumentParser(f"visual-o1 {name}", add_help=False)
        parser.add_argument("overrides", nargs="*", metavar="key=value")
        parser.add_argument("--config-dir", "-cd")
        parser.add_argument("--import", dest="modules", action="append", default=[])
        parser.add_argument("--help", "-h", action="store_true")
        options = parser.parse_intermixed_args(arguments)
        sys.path += [os.getcwd(), os.path.abspath(options.config_dir or ".")]  # a user's own `_target_` lives there
        try:
            with showing_logs():
                config = compose(name, options.overrides, options.config_dir)
                if options.help:
                    say(f"{inspect.getdoc(job)}\n\nKeys:\n{explained_keys(config)}\n\nOptions:\n{_OPTIONS}")
                    return
                _import_all(options.modules)
                job(config)
        except KeyboardInterrupt:
            print("Stopped. The same command resumes the run.", file=sys.stderr)
            sys.exit(130)
        except UserError as error:
            sys.exit(f"error: {error}")
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            if not error.filename and error.errno != errno.ENOSPC:
                raise
            sys.exit(f"error: {error.filename or 'disk'}: {error.strerror}. Put that right and run the command again.")

    return main


def _import_all(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            remedy = "Give a module in the working directory or --config-dir."
            raise UserError(f"--import {module}: {error}. {remedy}") from None
