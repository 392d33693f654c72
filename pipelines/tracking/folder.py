"""A run's output folder, which the same command resumes and any other leaves alone."""

import json
import re
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evaluate.data.tables import read_json
from evaluate.errors import UserError
from evaluate.files import digest, json_lines, write_atomically, write_json
from pipelines.config.compose import Config, flattened

FORMAT = 1
_RUNS = Path("artifacts/runs")
OUTPUTS = (
    *("summary.json", "predictions.jsonl", "report.html", "experience.json", "reflections.jsonl"),
    *("submission.json", "screened.jsonl", "screened.csv"),
)
_FREE = re.compile(
    r"output_dir|cache_dir|max_failed_share|dry_run|refresh|(mlflow|ray|report)\..*|data\.(path|images|allow_outside)"
    r"|[\w.]+\.(concurrency|timeout|retries|api_key_env|memory_gb|replicas|save_every)"
)
"""Keys that cannot change a result, or whose content is hashed instead."""


class RunFolder:
    def __init__(self, command: str, config: Config, path: Path | None, contents: dict[str, Any]) -> None:
        """`contents` holds what the config only names, such as the hash of the data."""
        settings = {key: value for key, value in flattened(config.values) if not _FREE.fullmatch(key)}
        identity = json.loads(json.dumps({"command": command, **settings, **contents}))
        self.path = path or (_RUNS / f"{command}-{digest(identity)[:8]}").absolute()
        self._state: dict[str, Any] = {"format": FORMAT, "identity": identity, "token": uuid.uuid4().hex}
        if (self.path / "run.json").exists():
            self._resume(read_json(self.path / "run.json"))
        elif taken := [name for name in (*OUTPUTS, "adapter") if (self.path / name).exists()]:
            raise UserError(f"{self.path} holds a {taken[0]} that this run would overwrite. Choose another output_dir.")

    def _resume(self, state: Any) -> None:
        if not isinstance(state, dict) or state.get("format") != FORMAT:
            raise UserError(f"{self.path / 'run.json'} is not of a run that can be resumed. Choose another output_dir.")
        old, new = state["identity"], self._state["identity"]
        if changes := [f"{k}: was {old.get(k)}, is {new.get(k)}" for k in old if old.get(k) != new.get(k)]:
            lines = "\n  ".join(changes if old["command"] == new["command"] else changes[:1])
            raise UserError(f"{self.path} holds another run. Choose another output_dir. What differs:\n  {lines}")
        self._state = state

    @property
    def token(self) -> str:
        """Tags the MLflow run, which is found by it again, however the process ended."""
        return str(self._state["token"])

    def lock(self) -> FileLock:
        """Release it at the end. The system does so for a process that is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or choose another output_dir.") from None
        for partial in self.path.glob(".*.partial"):
            partial.unlink()
        return lock

    def claim(self) -> None:
        write_json(self.path / "run.json", self._state)

    def write_results(self, summary: dict[str, Any], predictions: list[dict[str, Any]]) -> None:
        write_atomically(self.path / "predictions.jsonl", json_lines(predictions))
        self.write_summary(summary)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format": FORMAT, **summary})
