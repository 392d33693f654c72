"""Keeps private rows out of a store that is not on this machine. The run's folder has them all the same."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluate.data.sample import Sample
from evaluate.data.tables import csv_text
from evaluate.files import json_lines
from evaluate.results import Outcome
from optimize.advice import FILES

_WITHOUT_ROWS = (*FILES.values(), "adapter")
"""Nothing is learned from a private row."""


class PrivateRows:
    """What a run knows of them."""

    def __init__(self) -> None:
        self.ids: set[str] = set()
        self._messages: set[str] = set()

    def add(self, rows: Sequence[Sample], outcomes: Iterable[Mapping[str, Outcome]] = ()) -> None:
        """A failure's message may quote the row or name its photo, and notes and verdicts quote such messages."""
        self.ids |= {row.id for row in rows if row.private}
        for found in outcomes:
            failures = [found[key].failure for key in self.ids & found.keys()]
            self._messages |= {failure.message for failure in failures if failure and failure.message}

    def hidden(self, value: Any) -> Any:
        """A text, or any JSON value, without those messages."""
        if isinstance(value, dict):
            return {key: self.hidden(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return [self.hidden(one) for one in value]
        if isinstance(value, str):
            for message in sorted(self._messages, key=len, reverse=True):
                value = value.replace(message, "on a private row")
        return value

    def shareable(self, files: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
        """Of a run's files: those that may go as they are, and by name the text to send for some of the others.

        A file that is not known here, such as a submission, stays behind if the run has a private row.
        """
        whole: list[Path] = []
        rewritten: dict[str, str] = {}
        for file in files:
            if file.name == "screened.jsonl":
                lines = [line for line in _lines(file) if not line.get("private") and line["id"] not in self.ids]
                rewritten |= {"screened.jsonl": json_lines(lines), "screened.csv": csv_text(lines)}
            elif file.name == "screened.csv":
                continue
            elif not self.ids or file.name in _WITHOUT_ROWS:
                whole.append(file)
            elif file.name == "summary.json":
                rewritten[file.name] = json.dumps(self.hidden(json.loads(file.read_bytes())), indent=1)
            elif key := {"predictions.jsonl": "id", "reflections.jsonl": "sample_id"}.get(file.name):
                rewritten[file.name] = json_lines(line for line in _lines(file) if line[key] not in self.ids)
        return whole, rewritten


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]
