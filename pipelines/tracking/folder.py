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
_OUTPUTS = (
    "summary.json",
    "predictions.jsonl",
    "report.html",
    "experience.json",
    "reflections.jsonl",
    "submission.json",
    "screened.jsonl",
    "screened.csv",
    "frame.json",
    "incumbent.json",
    DOUBTFUL,
    "adapter",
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
    """Returns the version of the built-in sets with which the folder's run began, or today's for a new folder."""
    state = read_json(folder / "run.json") if (folder / "run.json").is_file() else None
    return int(state.get("builtin", 1)) if isinstance(state, dict) else _BUILTIN


class RunFolder:
    def __init__(self, config: Config, path: Path | None, contents: dict[str, Any]) -> None:
        """`contents` holds what the config only names, such as the hash of the data."""
        self._settings = {key: value for key, value in config.described().items() if not _FREE.fullmatch(key)}
        self._given = config.given
        identity = {"command": config.command, **self._settings, **contents}
        identity = json.loads(json.dumps(identity))  # so that it equals what is read back from run.json
        self.path = path or (_RUNS / f"{config.command}-{digest(identity)[:8]}").absolute()
        self._state: dict[str, Any] = {
            "format": FORMAT,
            "identity": identity,
            "token": uuid.uuid4().hex,
            "builtin": builtin_version(self.path),
            "attempt": uuid.uuid4().hex[:12],
        }
        if (self.path / "run.json").exists():
            self._resume(read_json(self.path / "run.json"))
        elif taken := [name for name in _OUTPUTS if (self.path / name).exists()]:
            raise UserError(f"{self.path} holds a {taken[0]} that this run would overwrite. Choose another output_dir.")

    def _resume(self, state: Any) -> None:
        if not isinstance(state, dict) or state.get("format") != FORMAT:
            raise UserError(f"{self.path / 'run.json'} is not of a run that can be resumed. Choose another output_dir.")
        old = state["identity"]
        new = self._state["identity"]
        changed = [key for key in old if old[key] != new.get(key)] + self._added_keys(old)
        if refused := [key for key in changed if not self._may_change(key, changed)]:
            if old["command"] != new["command"]:  # then nearly every key differs
                refused = refused[:1]
            shown = "\n  ".join(f"{key}: was {old.get(key)}, is {new.get(key)}" for key in refused)
            raise UserError(f"{self.path} holds another run. Choose another output_dir. What differs:\n  {shown}")
        if state.get("attempt"):
            self._state["attempt"] = state["attempt"]
        if not changed:
            self._state["token"] = state["token"]

    def _added_keys(self, old: dict[str, Any]) -> list[str]:
        """Returns the keys that the folder does not know, and that the user set or that switch on a new section.

        Any other key that it does not know is a later release's default.
        """
        old_sections = {key.partition(".")[0] for key in old}
        added = []
        for key, value in self._settings.items():
            if key in old or value in (None, [], {}):
                continue
            is_in_new_section = key.partition(".")[0] not in old_sections
            if key in self._given or (value and is_in_new_section):
                added.append(key)
        return added

    def _may_change(self, key: str, changed: list[str]) -> bool:
        if key in ("prompt_hash", "scored_hash") and "prompt.max_tokens" in changed:  # they cover that key
            return True
        if _ADVISED.fullmatch(key):
            return True
        if _UNTIL_RESULT.fullmatch(key) or key == "scored_hash":
            return not any((self.path / name).exists() for name in ("summary.json", "checkpoint.zip"))
        return False

    @property
    def tags(self) -> dict[str, str]:
        """These are the tags of its MLflow run, which is found again by the token, however the process ended."""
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
        """Locks the folder. Release the lock at the end; the system does so for a process that is killed."""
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

    def outputs(self) -> list[Path]:
        """Returns the absolute paths of the results that are in the folder."""
        folder = self.path.absolute()
        named = [folder / name for name in _OUTPUTS]
        return [path for path in named if path.exists()] + list(folder.glob("submission-*"))

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format": FORMAT, **summary})
