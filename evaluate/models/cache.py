"""Replies on disk, a model behind them, and the one queue in which requests wait for it."""

import json
import logging
import math
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result, Usage

log = logging.getLogger(__name__)
FORMAT = 1
_TABLES = """
CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, result TEXT, checksum TEXT);
CREATE TABLE IF NOT EXISTS runs_v1 (key TEXT PRIMARY KEY, run TEXT);
"""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_OUTAGE_CALLS, _OUTAGE_IMAGES = 24, 8
"""So many calls in a row without a reply, about so many images, are no fault of single rows."""
_LINGER_SECONDS = 0.03
"""Generating for three chains costs little more than for one."""


def _as_text(result: Result) -> str:
    """Later keys are written only where they hold something, so that all other replies stay as format 1 has them."""
    fields = asdict(result)
    if not fields.get("features"):
        fields.pop("features", None)
    for name in ("cached_tokens", "cache_write_tokens"):
        if not fields["usage"][name]:
            del fields["usage"][name]
    return json.dumps(fields)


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

    def get(self, key: str, is_own: bool = False) -> Result | None:
        """With `is_own`, only what this run has stored. Older caches hold failures that a fix may have ended."""
        columns = "CAST(result AS BLOB), CAST(checksum AS BLOB), run"
        query = f"SELECT {columns} FROM replies LEFT JOIN runs_v1 USING (key) WHERE key = ?"
        row = self._using(lambda db: db.execute(query, [key]).fetchone())
        if row is None or (is_own and row[2] != self.run):
            return None
        if digest(row[0] or b"").encode() != row[1]:
            log.warning("Computing a reply again: its entry in %s is damaged.", self._path)
            return None
        fields = json.loads(row[0])
        fields |= {"usage": Usage(**fields["usage"]), "cached": True}
        if "kind" in fields:
            failure = Failure(**fields)
            return failure if failure.final else None
        reply = Reply(**fields | {"scores": tuple(fields["scores"]), "features": tuple(fields.get("features", ()))})
        return reply if reply.is_finite else None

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


class Batcher:
    """Joins the requests of several callers into batches, with those about one photo side by side."""

    def __init__(self, complete: Callable[[list[Request]], list[Result]], info: ModelInfo, linger: float) -> None:
        """A batch with room waits `linger` seconds for other callers."""
        self._complete, self._size, self._linger = complete, info.batch_size, linger
        self._workers = ThreadPoolExecutor(info.concurrency)
        self._lock = threading.Lock()
        self._queue: list[tuple[Request, Future[Result]]] = []

    def submit(self, requests: Sequence[Request]) -> list[Future[Result]]:
        """Cancelling a future withdraws its request, unless that has begun."""
        entries = [(request, Future[Result]()) for request in requests]
        with self._lock:
            self._queue += sorted(entries, key=lambda entry: [image.digest for image in entry[0].images])
        for _ in range(math.ceil(len(entries) / self._size)):
            self._workers.submit(self._run_a_batch)
        return [future for _, future in entries]

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    def _run_a_batch(self) -> None:
        if 0 < len(self._queue) < self._size:
            time.sleep(self._linger)
        with self._lock:
            taken, self._queue[: self._size] = self._queue[: self._size], []
        batch = [(request, future) for request, future in taken if future.set_running_or_notify_cancel()]
        try:
            results = self._complete([request for request, _ in batch]) if batch else []
        except BaseException as error:  # each caller raises it from its own future
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)


class CachedModel:
    """Asks the model only what the store lacks, and saves each batch as it arrives.

    Threads may share it. A request that several make is sent once: for all but its first caller it is `cached`.
    While `refresh` is set, only what this run has stored counts.
    """

    def __init__(self, model: Model, store: ReplyStore, refresh: bool = False) -> None:
        self._model, self._store, self.refresh, self._info = model, store, refresh, model.info()
        self._prefix = digest(self._info.identity)[:24]
        self._batcher = Batcher(self._compute, self._info, _LINGER_SECONDS)
        self._lock = threading.Lock()
        self._pending: dict[str, Future[Result]] = {}
        self._failed: dict[str, Failure] = {}
        """Failures that a fix may end. They hold for this run, and are not stored."""
        self._fatal: BaseException | None = None
        self._unanswered: list[tuple[str, ...]] = []
        self.computed = 0
        """How many requests the model has worked through."""

    def info(self) -> ModelInfo:
        """An endpoint may learn from its first reply that it thinks, which changes its tariff."""
        return replace(self._info, tariff=self._model.info().tariff)

    def is_cold(self) -> bool:
        """Whether the store has nothing to use from this model, which is then sure to be needed."""
        return self.refresh or not self._store.has_any(self._prefix)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        results: dict[str, Result] = {}
        awaited: dict[str, Future[Result]] = {}
        missing: dict[str, Request] = {}
        with self._lock:
            for key, request in {request.key: request for request in requests}.items():
                if key in self._pending and not self._pending[key].done():
                    awaited[key] = self._pending[key]
                elif key in self._failed:
                    results[key] = replace(self._failed[key], cached=True)
                elif stored := self._store.get(self._prefix + key, self.refresh):
                    results[key] = stored
                else:
                    missing[key] = request
            submitted = dict(zip(missing, self._batcher.submit(list(missing.values())), strict=True))
            self._pending = {key: one for key, one in self._pending.items() if not one.done()} | submitted
        awaited |= submitted
        for key, future in awaited.items():
            results[key] = future.result() if key in missing else replace(future.result(), cached=True)
        return [results[request.key] for request in requests]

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
            found = {request.key: result for request, result in zip(batch, results, strict=True)}
            self._store.put({self._prefix + k: one for k, one in found.items() if isinstance(one, Reply) or one.final})
            self._failed |= {key: one for key, one in found.items() if isinstance(one, Failure) and not one.retryable}
            self.computed += len(results)
            self._stop_in_an_outage(batch, results)
        except UserError as error:
            self._fatal = error
            raise
        return results

    def _stop_in_an_outage(self, batch: list[Request], results: list[Result]) -> None:
        """Every request in the queue would otherwise wait out its retries."""
        for request, result in zip(batch, results, strict=True):
            if not (isinstance(result, Failure) and result.kind == "unavailable"):
                self._unanswered = []
                continue
            self._unanswered.append(tuple(image.digest for image in request.images) or (request.key,))
            if len(self._unanswered) >= _OUTAGE_CALLS and len(set(self._unanswered)) >= _OUTAGE_IMAGES:
                raise UserError(
                    f"{self._info.name} is unavailable: {len(self._unanswered)} calls in a row failed "
                    f"({result.message}). The replies so far are kept, and the same command resumes the run."
                )
