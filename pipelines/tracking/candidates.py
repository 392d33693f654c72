"""A child run for each candidate. It appears while the search goes on, and is completed at the end."""

import json
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from optimize.experience import Experience
from optimize.learning.protocol import Findings
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.words import words
from pipelines.report import figures
from pipelines.tracking import runs, views
from pipelines.tracking.runs import Entries
from pipelines.tracking.store import Tracker

log = logging.getLogger("pipelines")
_MOST_LINES = 40


class CandidateRuns:
    """Their scores are from selection, since the test rows are for the winner alone."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._waiting: deque[tuple[dict[str, Entries], list[str]]] = deque(maxlen=1)
        """Only the newest standings are worth writing."""
        self._opened = self._failed = False
        self._finished: dict[str, tuple[str, dict[str, str]]] = {}
        """By an earlier attempt at this run: the id and the tags of each."""
        self._running: dict[str, tuple[str, Entries]] = {}
        """The id of each, and what was last written to it."""

    def update(self, leaderboard: Leaderboard) -> None:
        """For `Leaderboard.on_scored`. It returns at once, and a store that fails does not stop the learning."""
        self._waiting.append((self._entries(leaderboard, None), _columns(leaderboard)))
        self._tracker.background.submit(self._catch_up)

    def finish(self, findings: Findings, freeze: Callable[[Candidate], Experience], summary: dict[str, Any]) -> None:
        self._waiting.clear()
        self._tracker.background.submit(lambda: None).result()
        leaderboard = findings.leaderboard
        if self._failed or not self._opened:
            self._open(_columns(leaderboard))
        standings = self._entries(leaderboard, findings.selected)
        for candidate in leaderboard.candidates:
            entries = _completed(standings[candidate.name], candidate, freeze(candidate), summary)
            if candidate.name in self._finished:
                run_id, tags = self._finished[candidate.name]
                if tags.get("digest") in (None, entries.tags["digest"]):  # the first release wrote none
                    continue
                self._tracker.call(runs.delete_run, run_id)
            self._tracker.call(runs.end_run, self._write(candidate.name, entries), "FINISHED")

    def _open(self, columns: list[str]) -> None:
        self._finished, self._running = self._tracker.call(runs.finished_children, self._tracker.run), {}
        self._tracker.call(views.save, self._tracker.run_id, columns)
        self._opened = True

    def _catch_up(self) -> None:
        try:
            standings, columns = self._waiting.pop()
        except IndexError:  # an earlier call has written them
            return
        if self._failed:
            return
        self._failed = True  # until all is written, so that `finish` starts afresh and meets any error itself
        try:
            if not self._opened:
                self._open(columns)
            for name, entries in standings.items():
                if name not in self._finished:
                    self._write(name, entries)
        except (UserError, OSError) as error:
            log.warning("The candidates will reach MLflow only at the end of the run. %s", error)
        else:
            self._failed = False

    def _write(self, name: str, entries: Entries) -> str:
        if name not in self._running:
            run_id = self._tracker.call(runs.add_child, self._tracker.run, name, entries)
        else:
            run_id, before = self._running[name]
            if entries != before:
                self._tracker.call(runs.write, run_id, _news(entries, before))
        self._running[name] = run_id, entries
        return run_id

    def _entries(self, leaderboard: Leaderboard, selected: Candidate | None) -> dict[str, Entries]:
        private = self._tracker.private
        private.add(leaderboard.rows, leaderboard.outcomes.values())
        candidates = {candidate.name: candidate for candidate in leaderboard.candidates}
        standings = {name: leaderboard.standing(candidate) for name, candidate in candidates.items()}
        scores = [{"name": name, **one.scores()} for name, one in standings.items()]
        columns = figures.candidate_columns(any(row.ambiguous for row in leaderboard.rows))
        entries = {}
        for place, one in enumerate(figures.in_order(scores, selected.name if selected else None), 1):
            candidate, standing = candidates[one["name"]], standings[one["name"]]
            note = standing.note if self._tracker.run.is_local else private.hidden(standing.note)
            tags = {"kind": candidate.kind, "note": note, "run": self._tracker.folder.path.name}
            tags["selected"] = str(candidate is selected).lower()
            tags[views.OUTCOME] = figures.candidate_outcome(candidate.kind, note, candidate is selected)
            tags["mlflow.runColor"] = "#0072b2" if candidate is selected else "#c5cad1"
            metrics = {views.PLACE: float(place)}
            metrics |= {label: figures.rounded(key, one[key]) for key, label in columns.items() if key in one}
            if selected:
                metrics |= {f"val_{name}": value for name, value in standing.scores().items()}
            entries[candidate.name] = Entries(tags, _params(candidate), metrics, standing.rows)
        return entries


def _columns(leaderboard: Leaderboard) -> list[str]:
    """The scores and the outcome come first, since a small window has room for no more."""
    *scores, rows, calls = figures.candidate_columns(any(row.ambiguous for row in leaderboard.rows)).values()
    return [*scores, views.OUTCOME, rows, calls, views.PLACE]


def _params(candidate: Candidate) -> dict[str, str]:
    """One for each part of the prompts, so that the UI's comparison marks the parts that differ.

    A list, such as of lessons, has one for each line. That is named by its own words, so an added line moves no other.
    """
    params = {}
    for title, text in candidate.strategy.sections().items():
        key, lines = f"prompt/{title.removesuffix(' 1')}", text.split("\n", _MOST_LINES - 1)
        if title in ("answer", "system") and len(lines) <= 4:
            params[key] = text
        else:
            params |= {
                f"{key}/{' '.join(words(line)[:3])[:24]} {digest(line.strip())[:4]}": line.strip()
                for line in lines
                if line.strip()
            }
    params["strategy"] = getattr(candidate.strategy, "name", type(candidate.strategy).__name__)
    for name, number in (("seed", candidate.seed), ("round", candidate.round)):
        if number is not None:
            params[name] = str(number)
    return params


def _completed(entries: Entries, candidate: Candidate, experience: Experience, summary: dict[str, Any]) -> Entries:
    tags, metrics = {**entries.tags, "scored on": figures.selection_rows(summary)}, dict(entries.metrics)
    texts = {"experience.json": experience.model_dump_json(indent=1), "prompts.txt": experience.text(whole=True)}
    if reflection := candidate.reflection:
        tags |= {"reflection": reflection.status, "rejections": "; ".join(reflection.reasons)}
        metrics["experience_characters"] = len(reflection.after)
        if reflection.before_summary:
            metrics["characters_before_summary"] = len(reflection.before_summary)
        texts["reflection.json"] = json.dumps(asdict(reflection), indent=1)
    tags["digest"] = digest([tags, metrics, texts])[:12]
    return replace(entries, tags=tags, metrics=metrics, texts=texts)


def _news(entries: Entries, before: Entries) -> Entries:
    """Each value that is written takes time."""
    tags = {name: value for name, value in entries.tags.items() if before.tags.get(name) != value}
    metrics = {name: value for name, value in entries.metrics.items() if before.metrics.get(name) != value}
    return replace(entries, tags=tags, params={}, metrics=metrics)
