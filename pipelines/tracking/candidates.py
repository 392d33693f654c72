"""A child run for each candidate. It appears while the search goes on, and is completed at the end."""

import json
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from typing import Any

from evaluate.data.sample import Sample
from evaluate.files import digest
from optimize.experience import Experience
from optimize.learning.protocol import Findings
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.words import words
from pipelines.report import figures
from pipelines.tracking.tracker import Tracker

log = logging.getLogger("pipelines")
_MOST_LINES = 40


class CandidateRuns:
    """Their scores are from selection, since the test rows are for the winner alone."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._has_view = tracker, False
        self._writing: Future[None] | None = None

    def update(self, leaderboard: Leaderboard) -> None:
        """For `Leaderboard.on_scored`. It does not wait, and a store that fails does not stop the learning."""
        if self._writing is None or (self._writing.done() and not self._writing.exception()):
            entries = self._entries(leaderboard, None)
            self._writing = self._tracker.background.submit(self._write, leaderboard.rows, entries, False)

    def finish(self, findings: Findings, freeze: Callable[[Candidate], Experience], summary: dict[str, Any]) -> None:
        if self._writing and (error := self._writing.exception()):
            log.warning("The candidates reach MLflow only now, at the end of the run. %s", error)
        children = self._entries(findings.leaderboard, findings.selected)
        for candidate in findings.leaderboard.candidates:
            entries, experience = children[candidate.name], freeze(candidate)
            tags, metrics = entries["tags"], entries["metrics"]
            tags["scored on"] = figures.selection_rows(summary)
            texts = {"experience.json": experience.model_dump_json(indent=1), "prompts.txt": experience.text(True)}
            if reflection := candidate.reflection:
                tags |= {"reflection": reflection.status, "rejections": "; ".join(dict(reflection.rejected))}
                metrics["experience_characters"] = len(reflection.after)
                if reflection.before_summary:
                    metrics["characters_before_summary"] = len(reflection.before_summary)
                texts["reflection.json"] = json.dumps(asdict(reflection), indent=1)
            tags["digest"], entries["texts"] = digest([tags, metrics, texts])[:12], texts
        self._write(findings.leaderboard.rows, children, True)

    def _write(self, rows: list[Sample], children: dict[str, Any], are_final: bool) -> None:
        if not self._has_view:  # the scores and the outcome come first, since a small window has room for no more
            *scores, count, calls = figures.candidate_columns(any(row.ambiguous for row in rows)).values()
            self._tracker.store.save_view(self._tracker.run.id, [*scores, "outcome", count, calls, "place"])
            self._has_view = True
        self._tracker.store.write_children(self._tracker.run, children, are_final)

    def _entries(self, leaderboard: Leaderboard, selected: Candidate | None) -> dict[str, dict[str, Any]]:
        self._tracker.private.add(leaderboard.rows, leaderboard.outcomes.values())
        scores = [{"name": one.name, "it": one, **leaderboard.standing(one)} for one in leaderboard.candidates]
        columns, entries = figures.candidate_columns(any(row.ambiguous for row in leaderboard.rows)), {}
        for place, standing in enumerate(figures.in_order(scores, selected.name if selected else None), 1):
            name, candidate = standing.pop("name"), standing.pop("it")
            note = self._tracker.shown(leaderboard.notes.get(candidate, ""))
            tags = {"kind": candidate.kind, "note": note, "run": self._tracker.folder.path.name}
            tags["selected"] = str(candidate is selected).lower()
            tags["outcome"] = figures.candidate_outcome(candidate.kind, note, candidate is selected)
            tags["mlflow.runColor"] = "#0072b2" if candidate is selected else "#c5cad1"
            metrics = {columns[key]: figures.rounded(key, standing[key]) for key in columns if key in standing}
            metrics |= {"place": float(place)} | {f"val_{key}": value for key, value in standing.items() if selected}
            entries[name] = {"tags": tags, "params": _params(candidate), "metrics": metrics, "step": standing["rows"]}
        return entries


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
            for line in filter(None, map(str.strip, lines)):
                params[f"{key}/{' '.join(words(line)[:3])[:24]} {digest(line)[:4]}"] = line
    params["strategy"] = getattr(candidate.strategy, "name", type(candidate.strategy).__name__)
    return params | {name: str(n) for name in ("seed", "round") if (n := getattr(candidate, name)) is not None}
