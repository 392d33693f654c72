"""Turns a function of a configuration into a command, which ends in one message where the user can put it right."""

import argparse
import errno
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from evaluate.errors import UserError
from pipelines.config.compose import Config, compose
from pipelines.config.help import explained_keys
from pipelines.report.terminal import say, showing_logs

_OPTIONS = """\
  --config-dir DIR    adds options of your own, such as DIR/task/NAME.yaml
  --import MODULE     imports a module first, for an experience that holds a class of your own"""
_INTERRUPTED = 130
"""The exit status by which a shell knows Ctrl-C."""


def command(name: str, job: Callable[[Config], None]) -> Callable[..., None]:
    """Returns the command's `main`. The job's docstring opens its help."""

    def main(arguments: Sequence[str] | None = None) -> None:
        options = _parser(name).parse_intermixed_args(arguments)
        sys.path += [os.getcwd(), os.path.abspath(options.config_dir or ".")]  # a user's own `_target_` lives there
        with _exiting_on_errors(), showing_logs():
            config = compose(name, options.overrides, options.config_dir)
            if options.help:
                say(f"{inspect.getdoc(job)}\n\nKeys:\n{explained_keys(config)}\n\nOptions:\n{_OPTIONS}")
                return
            _import_all(options.modules)
            job(config)

    return main


def _parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"visual-o1 {name}", add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--import", dest="modules", action="append", default=[])
    parser.add_argument("--help", "-h", action="store_true")
    return parser


@contextmanager
def _exiting_on_errors() -> Iterator[None]:
    """What the user can put right ends in one message. Any other error keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. The same command resumes the run.", file=sys.stderr)
        sys.exit(_INTERRUPTED)
    except UserError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if not error.filename and error.errno != errno.ENOSPC:
            raise
        sys.exit(f"error: {error.filename or 'disk'}: {error.strerror}. Put that right and run the command again.")


def _import_all(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            remedy = "Give a module in the working directory or --config-dir."
            raise UserError(f"--import {module}: {error}. {remedy}") from None
