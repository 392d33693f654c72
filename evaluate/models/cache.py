"""Replies on disk, keyed by everything that can change them."""

import json
import logging
import sqlite3
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result, Usage

log = logging.getLogger(__name__)
FORMAT = 1
_OUTAGE_CALLS, _OUTAGE_IMAGES = 24, 8
"""So many calls in a row without a reply, about so many images, are no fault of single rows."""
_TABLE = "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, result TEXT, checksum TEXT)"
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class ReplyStore:
    """A SQLite file that several threads and runs can share."""

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / f"replies-v{FORMAT}.sqlite", threading.Lock()
        self._db: sqlite3.Connection | None = None

    def _using(self, work: Callable[[sqlite3.Connection], Any], mend: bool = True) -> Any:
        """A damaged file is moved aside, and a new one begun."""
        with self._lock:
            try:
                if self._db is None:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    self._db = sqlite3.connect(self._path, timeout=120, check_same_thread=False)
                    self._db.execute(_TABLE)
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

    def get(self, key: str) -> Result | None:
        query = "SELECT CAST(result AS BLOB), CAST(checksum AS BLOB) FROM replies WHERE key = ?"
        row = self._using(lambda db: db.execute(query, [key]).fetchone())
        if row is None:
            return None
        if digest(row[0] or b"").encode() != row[1]:
            log.warning("Computing a reply again: its entry in %s is damaged.", self._path)
            return None
        fields = json.loads(row[0])
        fields |= {"usage": Usage(**fields["usage"]), "cached": True}
        return Failure(**fields) if "kind" in fields else Reply(**fields | {"scores": tuple(fields["scores"])})

    def has_any(self, prefix: str) -> bool:
        query = "SELECT 1 FROM replies WHERE key GLOB ? LIMIT 1"
        return bool(self._using(lambda db: db.execute(query, [f"{prefix}*"]).fetchone()))

    def put(self, results: dict[str, Result]) -> None:
        texts = {key: json.dumps(asdict(result)) for key, result in results.items()}
        rows = [(key, text, digest(text.encode())) for key, text in texts.items()]
        self._using(lambda db: db.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", rows))


class CachedModel:
    """Asks the model only what the store lacks, and saves each batch as it arrives. Threads may share it."""

    def __init__(self, model: Model, store: ReplyStore) -> None:
        self._model, self._store, self._info = model, store, model.info()
        self._prefix = digest(self._info.identity)[:24]
        self._workers = ThreadPoolExecutor(self._info.concurrency)
        self._lock = threading.Lock()
        self._on_the_way: dict[str, Future[dict[str, Result]]] = {}
        self._fatal: BaseException | None = None
        self._unanswered: list[tuple[str, ...]] = []

    def info(self) -> ModelInfo:
        return self._info

    def is_cold(self) -> bool:
        """Whether the store has nothing from this model, which is then sure to be needed."""
        return not self._store.has_any(self._prefix)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        results: dict[str, Result] = {}
        missing: list[Request] = []
        with self._lock:
            for key, request in {request.key: request for request in requests}.items():
                if key in self._on_the_way:
                    continue
                if stored := self._store.get(self._prefix + key):
                    results[key] = stored
                else:
                    missing.append(request)
            missing.sort(key=lambda request: [image.digest for image in request.images])
            for first in range(0, len(missing), self._info.batch_size):
                batch = missing[first : first + self._info.batch_size]
                future = self._workers.submit(self._compute, batch)
                self._on_the_way |= {request.key: future for request in batch}
            awaited = {self._on_the_way[request.key]: None for request in requests if request.key not in results}
        for future in awaited:
            results |= future.result()
        return [results[request.key] for request in requests]

    def _compute(self, batch: list[Request]) -> dict[str, Result]:
        try:
            if self._fatal:  # a bad key is not tried once for every request in the queue
                raise self._fatal
            results = dict(zip((request.key for request in batch), self._model.complete(batch), strict=True))
            self._store.put({self._prefix + k: r for k, r in results.items() if isinstance(r, Reply) or r.final})
            self._watch(batch, results)
            return results
        except UserError as error:
            self._fatal = error
            raise
        finally:
            with self._lock:
                for request in batch:
                    del self._on_the_way[request.key]

    def _watch(self, batch: list[Request], results: dict[str, Result]) -> None:
        """Ends the run in an outage, since every request in the queue would otherwise wait out its retries."""
        for request in batch:
            result = results[request.key]
            if not (isinstance(result, Failure) and result.kind == "unavailable"):
                self._unanswered = []
                continue
            self._unanswered.append(tuple(image.digest for image in request.images) or (request.key,))
            if len(self._unanswered) >= _OUTAGE_CALLS and len(set(self._unanswered)) >= _OUTAGE_IMAGES:
                raise UserError(
                    f"{self._info.identity['name']} is unavailable: {len(self._unanswered)} calls in a row failed "
                    f"({result.message}). The replies so far are kept, and the same command resumes the run."
                )
