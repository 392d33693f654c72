"""Keeps private rows out of what is sent to a store on another machine."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.data.sample import Sample
from evaluate.files import csv_text, json_lines
from evaluate.results import Outcome
from optimize.experience import FILES
from pipelines.tracking.folder import DOUBTFUL

_WITHOUT_ROWS = (*FILES.values(), "adapter", DOUBTFUL)
"""These hold nothing of a private row, since nothing is learned from one."""
_ROW_KEYS = {"predictions.jsonl": "id", "reflections.jsonl": "sample_id"}
"""For each file with a line for each row, the key that holds the row's id."""


@dataclass(frozen=True, slots=True)
class Artifacts:
    files: list[Path]
    """The files that are sent as they are."""
    texts: dict[str, str]
    """What is sent in place of some of the others, by their names."""


class PrivateRows:
    """What a run knows of its private rows."""

    def __init__(self) -> None:
        self.ids: set[str] = set()
        self._messages: set[str] = set()

    def add(self, rows: Sequence[Sample], outcomes: Iterable[Mapping[str, Outcome]] = ()) -> None:
        """A failure's message may quote the row or name its photo, and notes and verdicts quote such messages."""
        self.ids |= {row.id for row in rows if row.private}
        for found in outcomes:
            failures = [found[row_id].failure for row_id in self.ids & found.keys()]
            self._messages |= {failure.message for failure in failures if failure and failure.message}

    def hidden(self, value: Any) -> Any:
        """Returns a text, or any JSON value, without the messages of the private rows' failures."""
        if isinstance(value, dict):
            return {key: self.hidden(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return [self.hidden(one) for one in value]
        if isinstance(value, str):
            for message in sorted(self._messages, key=len, reverse=True):
                value = value.replace(message, "on a private row")
        return value

    def shareable(self, files: Sequence[Path]) -> Artifacts:
        """A file that is not known here, such as a submission, stays behind if the run has a private row."""
        whole = []
        texts = {}
        for file in files:
            if file.name == "screened.jsonl":
                lines = [line for line in self._other_lines(file, "id") if not line.get("private")]
                texts["screened.jsonl"] = json_lines(lines)
                texts["screened.csv"] = csv_text(lines)
            elif file.name == "screened.csv":  # it is written anew from the lines above
                continue
            elif not self.ids or file.name in _WITHOUT_ROWS:
                whole.append(file)
            elif file.name == "summary.json":
                texts[file.name] = json.dumps(self.hidden(json.loads(file.read_bytes())), indent=1)
            elif file.name in _ROW_KEYS:
                texts[file.name] = json_lines(self._other_lines(file, _ROW_KEYS[file.name]))
        return Artifacts(whole, texts)

    def _other_lines(self, file: Path, key: str) -> list[dict[str, Any]]:
        """Reads those lines of a JSON Lines file in which `key` is not the id of a private row."""
        lines = [json.loads(line) for line in file.read_bytes().splitlines()]
        return [line for line in lines if line[key] not in self.ids]
