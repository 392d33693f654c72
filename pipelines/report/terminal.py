"""Messages, tables and progress. Users' and models' text is printed as it is, never as markup."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from evaluate.errors import UserError

_out = Console(markup=False, highlight=False, emoji=False)
_err = Console(markup=False, highlight=False, emoji=False, stderr=True)
_PLAIN_EVERY_SECONDS = 30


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
    (_out if _out.is_terminal else Console(markup=False, highlight=False, emoji=False, width=160)).print(table)


def show_facts(title: str, facts: dict[str, str]) -> None:
    say(f"\n{title}", "bold")
    for name, fact in facts.items():
        say(f"  {name:{max(map(len, facts))}}  {fact}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        _err.print(printable("warning: " * warns + record.getMessage()), style="yellow" * warns, soft_wrap=True)


def show_logs() -> None:
    """Our own packages' messages, and no library's."""
    for name in ("evaluate", "optimize", "pipelines"):
        logger = logging.getLogger(name)
        logger.handlers = [_Handler()]
        logger.setLevel(logging.INFO)
        logger.propagate = False
    logging.getLogger("hydra").setLevel(logging.CRITICAL)


@contextmanager
def progress(count: Callable[[], int], total: int, unit: str = "calls") -> Iterator[None]:
    """A bar on a terminal, and else a line now and then."""
    finished, began = threading.Event(), time.monotonic()
    columns = TextColumn(unit), BarColumn(), MofNCompleteColumn(), TextColumn("at most"), TimeRemainingColumn()
    bar = Progress(
        *columns, TextColumn("left"), console=_err, transient=True, speed_estimate_period=600, refresh_per_second=1
    )
    task = bar.add_task("", total=total)

    def follow() -> None:
        while not finished.wait(1 if _err.is_terminal else _PLAIN_EVERY_SECONDS):
            try:
                done = count()
            except UserError:  # a worker has died, which the run itself reports
                return
            bar.update(task, completed=done)
            if done and not _err.is_terminal:
                left = round((time.monotonic() - began) * max(0, total - done) / done)
                _err.print(f"{done:,} of at most {total:,} {unit}, up to {timedelta(seconds=left)} left")

    follower = threading.Thread(target=follow, daemon=True)
    if _err.is_terminal:
        bar.start()
    follower.start()
    try:
        yield
    finally:
        finished.set()
        follower.join(5)
        if _err.is_terminal:
            bar.stop()
