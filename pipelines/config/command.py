"""Turns a function of a configuration into a command."""

import argparse
import errno
import inspect
import logging
import os
import sys
from collections.abc import Callable, Sequence

from evaluate.errors import UserError
from pipelines.config.compose import Config, compose
from pipelines.report.terminal import show_logs


def command(name: str, job: Callable[[Config], None]) -> Callable[..., None]:
    """The job's docstring opens its help."""

    def main(arguments: Sequence[str] | None = None) -> None:
        parser = argparse.ArgumentParser(f"visual-o1 {name}", add_help=False)
        parser.add_argument("overrides", nargs="*", metavar="key=value")
        parser.add_argument("--config-dir", "-cd")
        parser.add_argument("--help", "-h", action="store_true")
        options = parser.parse_intermixed_args(arguments)
        show_logs()
        sys.path += [os.getcwd(), os.path.abspath(options.config_dir or ".")]  # a user's own `_target_` lives there
        try:
            config = compose(name, options.overrides, options.config_dir)
            if options.help:
                print(f"{inspect.getdoc(job)}\n\nKeys, with their values:\n\n{config.yaml()}")
            else:
                job(config)
        except UserError as error:
            sys.exit(f"error: {error}")
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            if not error.filename and error.errno != errno.ENOSPC:
                raise
            sys.exit(f"error: {error.filename or 'disk'}: {error.strerror}. Put that right and run the command again.")
        except KeyboardInterrupt:
            logging.getLogger("pipelines").warning("Stopped. The same command resumes the run.")
            sys.exit(130)

    return main
