"""Turns a function of a configuration into a command."""

import argparse
import errno
import inspect
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from evaluate.errors import UserError
from pipelines.config.compose import Config, compose
from pipelines.config.help import explained_keys
from pipelines.report.terminal import showing_logs

_OPTIONS = """\
  --config-dir DIR    adds options of your own, such as DIR/task/NAME.yaml
  --import MODULE     imports a module first, for an experience that holds a class of your own"""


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
                    print(f"{inspect.getdoc(job)}\n\nKeys:\n{explained_keys(config)}\n\nOptions:\n{_OPTIONS}")
                else:
                    _import_all(options.modules)
                    _stopping_politely(job, config)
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
            raise UserError(
                f"--import {module}: {error}. Give a module in the working directory or --config-dir."
            ) from None


def _stopping_politely(job: Callable[[Config], None], config: Config) -> None:
    try:
        job(config)
    except KeyboardInterrupt:
        logging.getLogger("pipelines").warning("Stopped. The same command resumes the run.")
        sys.exit(130)
