"""Replies on disk, each with the run that got it."""

import json
import logging
import sqlite3
import threading
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.protocol import Failure, Reply, Result, Usage

log = logging.getLogger(__name__)
FORMAT = 1
_TABLES = """
CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, result TEXT, checksum TEXT);
CREATE TABLE IF NOT EXISTS runs_v1 (key TEXT PRIMARY KEY, run TEXT);
"""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@dataclass(frozen=True, slots=True)
class Stored:
    result: Result
    run: str
    """The run that got it from the model. Empty in older caches."""


class ReplyStore:
    """A SQLite file that several threads and runs can share. What is stored is marked as `run`'s."""

    def __init__(self, folder: Path, run: str = "") -> None:
        self._path, self._lock = folder / f"replies-v{FORMAT}.sqlite", threading.Lock()
        self._db: sqlite3.Connection | None = None
        self.run = run or uuid.uuid4().hex[:12]

    def _using(self, work: Callable[[sqlite3.Connection], Any], mend: bool = True) -> Any:
        """A damaged file is moved aside, and a new one begun."""
        with self._lock:
            try:
                if self._db is None:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    self._db = sqlite3.connect(self._path, timeout=120, check_same_thread=False)
                    self._db.executescript(_TABLES)
                with self._db:
                    return work(self._db)
            except (sqlite3.Error, OSError) as error:
                self._db = None
                if not (mend and getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED):
                    raise UserError(
                        f"The reply cache {self._path} cannot be used ({error}). Free some disk space, or check "
                        "cache_dir. Then run the same command to resume."
                    ) from None
                aside = self._path.rename(self._path.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}"))
                log.warning("The reply cache was damaged, and is now %s. Its replies are computed again.", aside)
        return self._using(work, mend=False)

    def get(self, key: str) -> Stored | None:
        columns = "CAST(result AS BLOB), CAST(checksum AS BLOB), coalesce(run, '')"
        query = f"SELECT {columns} FROM replies LEFT JOIN runs_v1 USING (key) WHERE key = ?"
        row = self._using(lambda db: db.execute(query, [key]).fetchone())
        if row is None:
            return None
        content, checksum, run = row
        if digest(content or b"").encode() != checksum:
            log.warning("Computing a reply again: its entry in %s is damaged.", self._path)
            return None
        fields = json.loads(content)
        fields |= {"usage": Usage(**fields["usage"]), "cached": True}
        result = Failure(**fields) if "kind" in fields else Reply(**fields | {"scores": tuple(fields["scores"])})
        return Stored(result, run)

    def has_any(self, prefix: str) -> bool:
        query = "SELECT 1 FROM replies WHERE key GLOB ? LIMIT 1"
        return bool(self._using(lambda db: db.execute(query, [f"{prefix}*"]).fetchone()))

    def put(self, results: dict[str, Result]) -> None:
        texts = {key: json.dumps(asdict(result)) for key, result in results.items()}
        rows = [(key, text, digest(text.encode())) for key, text in texts.items()]

        def write(db: sqlite3.Connection) -> None:
            db.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", rows)
            db.executemany("INSERT OR REPLACE INTO runs_v1 VALUES (?, ?)", [(key, self.run) for key in texts])

        self._using(write)

    def forget(self, keys: list[str]) -> None:
        self._using(lambda db: db.executemany("DELETE FROM replies WHERE key = ?", [(key,) for key in keys]))

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
            self._db = None
