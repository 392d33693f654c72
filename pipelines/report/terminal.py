"""Messages, tables and progress. Users' and models' text is printed as it is, never as markup."""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

_IN_NOTEBOOK = Console().is_jupyter
_PLAIN_EVERY_SECONDS = 15
_PACKAGES = ("evaluate", "optimize", "pipelines", "visual_o1")


def _console(stderr: bool = False, width: int | None = None) -> Console:
    """A notebook gets plain text on one stream: it claims to be a terminal, and shows stderr as an error."""
    if _IN_NOTEBOOK:
        return Console(
            markup=False, highlight=False, emoji=False, width=width, force_jupyter=False, force_terminal=False
        )
    return Console(markup=False, highlight=False, emoji=False, width=width, stderr=stderr)


_out, _err = _console(), _console(stderr=True)


def printable(text: str) -> str:
    """Control characters would drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def say(text: str = "", style: str | None = None) -> None:
    _out.print(printable(text), style=style, soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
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
        _NotebookLine.clear()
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


class _NotebookLine:
    """A line that is written over, which a notebook shows with no widget installed."""

    _width = 0

    @classmethod
    def show(cls, text: str) -> None:
        print(f"\r{text:{cls._width}}\r", end="", flush=True)
        cls._width = len(text)

    @classmethod
    def clear(cls) -> None:
        if cls._width:
            cls.show("")


@contextmanager
def status_line() -> Iterator[Callable[[str, float], None]]:
    """Shows a text and a share: as a bar on a terminal, a line that moves in a notebook, and else now and then."""
    columns = BarColumn(16), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=_err, transient=True, refresh_per_second=1)
    task, last_line = bar.add_task("", total=1), time.monotonic()

    def show(text: str, share: float) -> None:
        nonlocal last_line
        if _err.is_terminal:
            bar.update(task, description=text, completed=share)
        elif _IN_NOTEBOOK:
            _NotebookLine.show(text)
        elif time.monotonic() - last_line >= _PLAIN_EVERY_SECONDS:
            _err.print(text, soft_wrap=True)
            last_line = time.monotonic()

    if _err.is_terminal:
        bar.start()
    try:
        yield show
    finally:
        _NotebookLine.clear()
        if _err.is_terminal:
            bar.stop()
