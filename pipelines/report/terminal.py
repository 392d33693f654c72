"""Messages, tables and progress. Users' and models' text is printed as it is, never as markup."""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from evaluate.errors import UserError

_IN_NOTEBOOK = Console().is_jupyter
_PLAIN_EVERY_SECONDS = 15
"""How often progress gets a line of its own in a file or a pipe, where no line can be written over."""
_PLAIN_WIDTH = 160
"""The width of a table in a file or a pipe, which has no width of its own."""
_FOLLOWER_SECONDS = 5
"""How long to wait for the last count, which may be asked of a worker that hangs."""
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PACKAGES = ("evaluate", "optimize", "pipelines", "visual_o1")


def _console(stderr: bool = False, width: int | None = None) -> Console:
    """A notebook gets plain text on one stream: it claims to be a terminal, and shows stderr as an error."""
    plain: dict[str, Any] = {"force_jupyter": False, "force_terminal": False} if _IN_NOTEBOOK else {"stderr": stderr}
    return Console(markup=False, highlight=False, emoji=False, width=width, **plain)


_out = _console()
_err = _console(stderr=True)


def printable(text: str) -> str:
    """Escapes control characters, which would drive the terminal, and any character that its encoding lacks."""
    text = text.encode(_out.encoding, "backslashreplace").decode(_out.encoding)
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0]).strip("'"), text)


def say(text: str = "", style: str | None = None) -> None:
    _out.print(printable(text), style=style, soft_wrap=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = [Column(printable(name), overflow="fold") for name in header]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    say(f"\n{title}", "bold")
    console = _out if _out.is_terminal else _console(width=_PLAIN_WIDTH)
    console.print(table)


def show_facts(title: str, facts: dict[str, str]) -> None:
    say(f"\n{title}", "bold")
    width = max(map(len, facts), default=0)
    for name, fact in facts.items():
        say(f"  {name:{width}}  {fact}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        _write_over("")
        if record.levelno >= logging.WARNING:
            _err.print(f"warning: {text}", style="yellow", soft_wrap=True)
        else:
            _err.print(text, soft_wrap=True)


@contextmanager
def showing_logs() -> Iterator[None]:
    """Shows our own packages' messages, and no library's. Their loggers are as before afterwards."""
    with ExitStack() as undo:
        for package in _PACKAGES:
            undo.enter_context(_showing(logging.getLogger(package)))
        yield


@contextmanager
def _showing(logger: logging.Logger) -> Iterator[None]:
    handlers = logger.handlers
    propagate = logger.propagate
    level = logger.level
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.propagate = propagate
        logger.setLevel(level)


def _can_write_over() -> bool:
    return _err.is_terminal or _IN_NOTEBOOK


def _write_over(text: str) -> None:
    if _can_write_over():
        width = _err.width - 1  # a full line would wrap
        print(f"\r{text:{width}.{width}}\r", end="", file=_err.file, flush=True)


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
    """Shows progress in a line that is written over on a terminal and in a notebook, and elsewhere now and then.

    `count` is called every second, from another thread, and once more at the end.
    """
    progress = Progress(most, unit, stage)
    finished = threading.Event()
    follower = threading.Thread(target=_follow, args=(progress, count, finished), daemon=True)
    follower.start()
    try:
        yield progress
    finally:
        finished.set()
        follower.join(_FOLLOWER_SECONDS)
        _write_over("")


def _follow(progress: Progress, count: Callable[[], Count], finished: threading.Event) -> None:
    with suppress(UserError):  # a worker has died, which the run itself reports
        seconds = 0
        while not finished.wait(1):
            seconds += 1
            line = progress.line(count())
            if _can_write_over():
                _write_over(line)
            elif seconds % _PLAIN_EVERY_SECONDS == 0:
                _err.print(line, soft_wrap=True)
        count()
