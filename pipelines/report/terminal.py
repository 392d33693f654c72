"""Messages, tables and progress. Users' and models' text is printed as it is, never as markup."""

import itertools
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from evaluate.errors import UserError

_IN_NOTEBOOK = Console().is_jupyter
_PLAIN_EVERY_SECONDS = 15
_PACKAGES = ("evaluate", "optimize", "pipelines", "visual_o1")


def _console(stderr: bool = False, width: int | None = None) -> Console:
    """A notebook gets plain text on one stream: it claims to be a terminal, and shows stderr as an error."""
    plain: dict[str, Any] = {"force_jupyter": False, "force_terminal": False} if _IN_NOTEBOOK else {"stderr": stderr}
    return Console(markup=False, highlight=False, emoji=False, width=width, **plain)


_out, _err = _console(), _console(stderr=True)


def printable(text: str) -> str:
    """With escapes for control characters, which would drive the terminal, and for what its encoding lacks."""
    text = text.encode(_out.encoding, "backslashreplace").decode(_out.encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str = "", style: str | None = None) -> None:
    _out.print(printable(text), style=style, soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(printable(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    say(f"\n{title}", "bold")
    (_out if _out.is_terminal else _console(width=160)).print(table)


def show_facts(title: str, facts: dict[str, str]) -> None:
    say(f"\n{title}", "bold")
    for name, fact in facts.items():
        say(f"  {name:{max(map(len, facts))}}  {fact}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, style = printable(record.getMessage()), None
        if record.levelno >= logging.WARNING:
            text, style = f"warning: {text}", "yellow"
        _write_over("")
        _err.print(text, style=style, soft_wrap=True)


@contextmanager
def showing_logs() -> Iterator[None]:
    """Shows our own packages' messages, and no library's. Their loggers are as before afterwards."""
    before = {logger: (logger.handlers, logger.level, logger.propagate) for logger in map(logging.getLogger, _PACKAGES)}
    for logger in before:
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        for logger, (handlers, level, propagate) in before.items():
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)


def _write_over(text: str) -> None:
    if _err.is_terminal or _IN_NOTEBOOK:
        print(f"\r{text:{_err.width - 1}.{_err.width - 1}}\r", end="", file=_err.file, flush=True)


@dataclass(frozen=True, slots=True)
class Count:
    done: float
    """A request in the middle of its batch counts in part."""
    waiting_for: str = ""
    """The role of another model, while that one alone is at work."""
    done_by_other: float = 0.0


@dataclass(slots=True)
class Progress:
    most: int
    unit: str
    stage: str

    def line(self, count: Count) -> str:
        line = f"{self.stage}: {int(count.done):,} of at most {self.most:,} {self.unit}"
        if count.waiting_for:
            return f"{line}; waiting for the {count.waiting_for}, at its call {int(count.done_by_other) + 1:,}"
        return line if count.done else f"{line}; waiting for the model to start"


@contextmanager
def showing_progress(count: Callable[[], Count], most: int, unit: str, stage: str) -> Iterator[Progress]:
    """In a line that is written over on a terminal and in a notebook, and else now and then.

    `count` is called every second, from another thread, and once more at the end.
    """
    progress, finished = Progress(most, unit, stage), threading.Event()

    def follow() -> None:
        with suppress(UserError):  # a worker has died, which the run itself reports
            seconds = itertools.count(1)
            while not finished.wait(1):
                _write_over(line := progress.line(count()))
                if not (_err.is_terminal or _IN_NOTEBOOK or next(seconds) % _PLAIN_EVERY_SECONDS):
                    _err.print(line, soft_wrap=True)
            count()

    (follower := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield progress
    finally:
        finished.set()
        follower.join(5)
        _write_over("")
