"""Keeps replies on disk, so that a model is asked each request only once."""

import json
import logging
import sqlite3
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.batching import Batcher
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result, Usage

log = logging.getLogger(__name__)
FORMAT = 1
_TABLES = """
CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, result TEXT, checksum TEXT);
CREATE TABLE IF NOT EXISTS runs_v1 (key TEXT PRIMARY KEY, run TEXT);
"""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_LOCKED_SECONDS = 120
"""How long to wait while another run writes to the same file."""
_OUTAGE_CALLS = 24
"""So many calls in a row without a reply mean that the service is down."""
_OUTAGE_IMAGES = 8
"""Those calls must be about so many different images, or else a few bad rows could be the cause."""
_LINGER_SECONDS = 0.03
"""A batch waits so long for other callers, since generating for three chains costs little more than for one."""


def _as_text(result: Result) -> str:
    """Writes a result as JSON. Keys that came after format 1 are left out where they hold nothing."""
    fields = asdict(result)
    if not fields.get("features"):
        fields.pop("features", None)
    for name in ("cached_tokens", "cache_write_tokens"):
        if not fields["usage"][name]:
            del fields["usage"][name]
    return json.dumps(fields)


def _from_text(text: bytes) -> Result | None:
    """Reads a stored result. Older caches hold failures and overflows that a fix may have ended: those give None."""
    fields = json.loads(text)
    fields["usage"] = Usage(**fields["usage"])
    fields["cached"] = True
    if "kind" in fields:
        failure = Failure(**fields)
        return failure if failure.final else None
    fields["scores"] = tuple(fields["scores"])
    fields["features"] = tuple(fields.get("features", ()))
    reply = Reply(**fields)
    return reply if reply.is_finite else None


def _is_damage(error: Exception) -> bool:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the higher bits only refine it
    return primary_code in _DAMAGED


class ReplyStore:
    """A SQLite file that several threads and runs can share. What is stored is marked as `run`'s."""

    def __init__(self, folder: Path, run: str = "") -> None:
        self._path = folder / f"replies-v{FORMAT}.sqlite"
        self._lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self.run = run or uuid.uuid4().hex[:12]

    def _using(self, work: Callable[[sqlite3.Connection], Any], mend: bool = True) -> Any:
        """Runs `work` in one transaction. With `mend`, a damaged file is moved aside and `work` gets a new one."""
        with self._lock:
            try:
                with self._connection() as db:
                    return work(db)
            except (sqlite3.Error, OSError) as error:
                self._db = None
                if not (mend and _is_damage(error)):
                    raise UserError(
                        f"The reply cache {self._path} cannot be used ({error}). Free some disk space, or check "
                        "cache_dir. Then run the same command to resume."
                    ) from None
                aside = self._path.rename(self._path.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}"))
                log.warning("The reply cache was damaged, and is now %s. Its replies are computed again.", aside)
        return self._using(work, mend=False)

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self._path, timeout=_LOCKED_SECONDS, check_same_thread=False)
            self._db.executescript(_TABLES)
        return self._db

    def get(self, key: str, is_own: bool = False) -> Result | None:
        """Returns the result under a key, if there is a sound one. With `is_own`, this run must have stored it."""
        columns = "CAST(result AS BLOB), CAST(checksum AS BLOB), run"
        query = f"SELECT {columns} FROM replies LEFT JOIN runs_v1 USING (key) WHERE key = ?"
        row = self._using(lambda db: db.execute(query, [key]).fetchone())
        if row is None:
            return None
        text, checksum, run = row
        if is_own and run != self.run:
            return None
        if digest(text or b"").encode() != checksum:
            log.warning("Computing a reply again: its entry in %s is damaged.", self._path)
            return None
        return _from_text(text)

    def has_any(self, prefix: str) -> bool:
        query = "SELECT 1 FROM replies WHERE key GLOB ? LIMIT 1"
        return bool(self._using(lambda db: db.execute(query, [f"{prefix}*"]).fetchone()))

    def put(self, results: dict[str, Result]) -> None:
        texts = {key: _as_text(result) for key, result in results.items()}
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


class CachedModel:
    """Asks the model only what the store lacks, and saves each batch as it arrives.

    Threads may share it. A request that several make is sent once: for all but its first caller it is `cached`.
    While `refresh` is set, only what this run has stored counts.
    """

    def __init__(self, model: Model, store: ReplyStore, refresh: bool = False) -> None:
        self._model = model
        self._store = store
        self.refresh = refresh
        self._info = model.info()
        self._prefix = digest(self._info.identity)[:24]
        self._batcher = Batcher(self._compute, self._info, _LINGER_SECONDS)
        self._lock = threading.Lock()
        self._pending: dict[str, Future[Result]] = {}
        self._failed: dict[str, Failure] = {}
        """Failures that a fix may end. They hold for this run, and are not stored."""
        self._fatal: BaseException | None = None
        self._unanswered: list[tuple[str, ...]] = []
        """What each call was about, among the latest calls that all got no reply."""
        self.computed = 0
        """How many requests the model has worked through."""

    def info(self) -> ModelInfo:
        """An endpoint may learn from its first reply that it thinks, which changes its tariff."""
        return replace(self._info, tariff=self._model.info().tariff)

    def is_cold(self) -> bool:
        """Whether the store has nothing to use from this model, which is then sure to be needed."""
        return self.refresh or not self._store.has_any(self._prefix)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        distinct = {request.key: request for request in requests}
        results: dict[str, Result] = {}
        sent_by_others: dict[str, Future[Result]] = {}
        missing: list[Request] = []
        with self._lock:
            for key, request in distinct.items():
                if key in self._pending and not self._pending[key].done():
                    sent_by_others[key] = self._pending[key]
                elif known := self._known(key):
                    results[key] = known
                else:
                    missing.append(request)
            sent_by_us = self._submit(missing)
        for key, future in sent_by_others.items():
            results[key] = replace(future.result(), cached=True)
        for key, future in sent_by_us.items():
            results[key] = future.result()
        return [results[request.key] for request in requests]

    def _known(self, key: str) -> Result | None:
        if key in self._failed:
            return replace(self._failed[key], cached=True)
        return self._store.get(self._prefix + key, is_own=self.refresh)

    def _submit(self, requests: list[Request]) -> dict[str, Future[Result]]:
        """Queues the requests, and notes them so that other callers wait for the same results."""
        futures = self._batcher.submit(requests)
        submitted = {request.key: future for request, future in zip(requests, futures, strict=True)}
        unfinished = {key: future for key, future in self._pending.items() if not future.done()}
        self._pending = unfinished | submitted
        return submitted

    def forget(self, request_keys: Sequence[str]) -> None:
        self._store.forget([self._prefix + key for key in request_keys])

    def close(self) -> None:
        """Sends nothing more. What is in flight is still stored when it arrives."""
        self._fatal = self._fatal or UserError("The run has ended.")
        self._batcher.close()

    def _compute(self, batch: list[Request]) -> list[Result]:
        if self._fatal:  # a bad key is not tried once for every request in the queue
            raise self._fatal
        try:
            results = list(self._model.complete(batch))
            if len(results) != len(batch) or not all(isinstance(result, Reply | Failure) for result in results):
                raise UserError(f"{self._info.name}: complete() must return a Reply or Failure for each request.")
            self._keep({request.key: result for request, result in zip(batch, results, strict=True)})
            self.computed += len(results)
            self._stop_in_an_outage(batch, results)
        except UserError as error:
            self._fatal = error
            raise
        return results

    def _keep(self, results: dict[str, Result]) -> None:
        """Stores replies and refusals on disk. Other failures that a retry would not end are kept for this run."""
        lasting = {key: result for key, result in results.items() if isinstance(result, Reply) or result.final}
        self._store.put({self._prefix + key: result for key, result in lasting.items()})
        for key, result in results.items():
            if isinstance(result, Failure) and not result.retryable:
                self._failed[key] = result

    def _stop_in_an_outage(self, batch: list[Request], results: list[Result]) -> None:
        """Raises once the service seems down. Every request in the queue would otherwise wait out its retries."""
        for request, result in zip(batch, results, strict=True):
            if not (isinstance(result, Failure) and result.kind == "unavailable"):
                self._unanswered = []
                continue
            photos = tuple(image.digest for image in request.images)
            self._unanswered.append(photos or (request.key,))
            if len(self._unanswered) >= _OUTAGE_CALLS and len(set(self._unanswered)) >= _OUTAGE_IMAGES:
                raise UserError(
                    f"{self._info.name} is unavailable: {len(self._unanswered)} calls in a row failed "
                    f"({result.message}). The replies so far are kept, and the same command resumes the run."
                )
