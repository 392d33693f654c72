"""A run's output folder, which the same command resumes and any other leaves alone."""

import json
import re
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evaluate.errors import UserError
from evaluate.files import digest, read_json, write_json
from pipelines.config.compose import Config

FORMAT = 1
_BUILTIN = 3
"""The version of the built-in sets. The first release recorded none."""
_RUNS = Path("artifacts/runs")
DOUBTFUL = "doubtful.csv"
OUTPUTS = (
    *("summary.json", "predictions.jsonl", "report.html", "experience.json", "reflections.jsonl"),
    *("submission.json", "screened.jsonl", "screened.csv", "frame.json", "incumbent.json", DOUBTFUL),
)
_FREE = re.compile(
    r"output_dir|cache_dir|max_failed_share|dry_run|refresh|(mlflow|ray|report)\..*|data\.(path|images|allow_outside)"
    r"|[\w.]+\.(concurrency|timeout|retries|api_key_env|memory_gb|replicas|save_every)"
)
"""Keys that cannot change a result, or whose content is hashed instead."""
_ADVISED = re.compile(
    r"budget\..*|prompt\.max_tokens|reflection\.\w*tokens"
    r"|[\w.]+\.(reasoning_tokens|reasoning_effort|api_version|images|image_tokens|\w+_price|extra_body.*)"
)
"""Keys that our messages advise changing. The run then goes on in the same folder, as a new run in MLflow."""
_UNTIL_RESULT = re.compile(r"(student|teacher|judge|disambiguator|decider|task\.generator|prompt)[._].*")
"""The models and the prompt may change too, while the folder has no result."""


def builtin_version(folder: Path) -> int:
    """That of the built-in sets with which the folder's run began. Before the third, no set was in shorthand."""
    state = read_json(folder / "run.json") if (folder / "run.json").is_file() else None
    return int(state.get("builtin", 1)) if isinstance(state, dict) else _BUILTIN


class RunFolder:
    def __init__(self, config: Config, path: Path | None, contents: dict[str, Any]) -> None:
        """`contents` holds what the config only names, such as the hash of the data."""
        settings = {key: value for key, value in config.described().items() if not _FREE.fullmatch(key)}
        identity = json.loads(json.dumps({"command": config.command, **settings, **contents}))
        self.path = path or (_RUNS / f"{config.command}-{digest(identity)[:8]}").absolute()
        self._state: dict[str, Any] = {"format": FORMAT, "identity": identity, "token": uuid.uuid4().hex}
        self._state |= {"builtin": builtin_version(self.path), "attempt": uuid.uuid4().hex[:12]}
        self._settings, self._given = settings, config.given
        if (self.path / "run.json").exists():
            self._resume(read_json(self.path / "run.json"))
        elif taken := [name for name in (*OUTPUTS, "adapter") if (self.path / name).exists()]:
            raise UserError(f"{self.path} holds a {taken[0]} that this run would overwrite. Choose another output_dir.")

    def _resume(self, state: Any) -> None:
        if not isinstance(state, dict) or state.get("format") != FORMAT:
            raise UserError(f"{self.path / 'run.json'} is not of a run that can be resumed. Choose another output_dir.")
        old, new = state["identity"], self._state["identity"]
        changed = [key for key in old if old[key] != new.get(key)]
        # Any other key that the folder does not know is a later release's default.
        sections = {key.partition(".")[0] for key in old}
        unknown = [key for key, value in self._settings.items() if key not in old and value not in (None, [], {})]
        changed += [key for key in unknown if key in self._given or (new[key] and key.split(".")[0] not in sections)]
        if refused := [key for key in changed if not self._may_change(key, changed)]:
            lines = [f"{key}: was {old.get(key)}, is {new.get(key)}" for key in refused]
            shown = "\n  ".join(lines if old["command"] == new["command"] else lines[:1])
            raise UserError(f"{self.path} holds another run. Choose another output_dir. What differs:\n  {shown}")
        self._state["attempt"] = state.get("attempt") or self._state["attempt"]
        if not changed:
            self._state["token"] = state["token"]

    def _may_change(self, key: str, changed: list[str]) -> bool:
        if key in ("prompt_hash", "scored_hash") and "prompt.max_tokens" in changed:  # they cover that key
            return True
        has_result = any((self.path / name).exists() for name in ("summary.json", "checkpoint.zip"))
        is_free = _UNTIL_RESULT.fullmatch(key) or key == "scored_hash"
        return bool(_ADVISED.fullmatch(key) or (is_free and not has_result))

    @property
    def tags(self) -> dict[str, str]:
        """Of its MLflow run, which is found again by the token, however the process ended."""
        known = {name: self._state["identity"].get(name, "") for name in ("command", "data_hash")}
        return known | {"folder_token": self._state["token"]}

    @property
    def attempt(self) -> str:
        """Marks the run's own replies in the cache. It lasts until `finish`, so that a resumed run knows them."""
        return str(self._state["attempt"])

    def finish(self) -> None:
        """From now on, the same command is a new run, for which a model may have changed."""
        write_json(self.path / "run.json", self._state | {"attempt": None})

    def claim(self) -> FileLock:
        """Release it at the end. The system does so for a process that is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or choose another output_dir.") from None
        for partial in self.path.glob(".*.partial"):
            partial.unlink()
        write_json(self.path / "run.json", self._state)
        return lock

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format": FORMAT, **summary})
