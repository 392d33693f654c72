"""Writes what optimize and evaluate leave behind, to the folder and to MLflow, where each candidate is a child run."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from itertools import chain, islice, zip_longest
from typing import Any

from evaluate.data.sample import Sample
from evaluate.files import digest, json_lines, write_atomically, write_json
from evaluate.messages import Turn
from evaluate.predictions import content_of
from evaluate.results import Outcomes, prediction_rows
from evaluate.words import words
from optimize.experience import Experience
from optimize.learning.protocol import Findings
from optimize.selection.leaderboard import Candidate, Leaderboard
from pipelines.report import figures
from pipelines.report.cards import address
from pipelines.report.names import label
from pipelines.report.page import render
from pipelines.report.record import CHANGES, Report, problem
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.tracker import Tracker

log = logging.getLogger("pipelines")
MOST_TRACES = 9
_MOST_LINES = 40


def publish(report: Report, tracker: Tracker) -> None:
    """The folder comes first, so that it is whole if the store fails."""
    _write_results(report, tracker.folder)
    write_atomically(tracker.folder.path / "report.html", render(report))
    tracker.private.add(report.rows, report.outcomes.values())
    tracker.log_results(report.summary, _table(report))
    if tracker.private.ids and not tracker.run.is_local:
        reflections = [one for one in report.reflections if one.sample_id not in tracker.private.ids]
        shared = render(replace(report, summary=tracker.shown(report.summary), reflections=reflections))
        tracker.store.write(tracker.run.id, texts={"report.html": shared})
    # Of the entry that the report is about: rows that it fixed, broke, left and failed on, in turn.
    outcomes = report.outcomes[report.subject]
    labelled = []
    for change in CHANGES:
        rows = sorted(report.changes[change], key=lambda row: not report.is_wrong(row))
        labelled.append([(change, row) for row in rows if outcomes[row.id].steps])
    traces = [_trace(report, *pair) for pair in islice(filter(None, chain(*zip_longest(*labelled))), MOST_TRACES)]
    if traces and (lost := tracker.store.write_traces(tracker.run, label(report.subject), traces)):
        log.warning("MLflow did not take %d of the %d traces. predictions.jsonl has every step.", lost, len(traces))


def _scored_entries(report: Report) -> dict[str, Outcomes]:
    """Those of summary.json. An evaluation's page may also show an experience's frame, which is no entry."""
    return {name: found for name, found in report.outcomes.items() if name in report.summary["results"]}


def _write_results(report: Report, folder: RunFolder) -> None:
    task, rows = report.task, report.rows
    lines, contents = [], {row.id: content_of(row, task) for row in rows}
    for name, found in _scored_entries(report).items():
        made = {key: one for key, one in found.items() if not one.failure}
        kept = found | {k: replace(one, prediction=task.keep(one.prediction, folder.path)) for k, one in made.items()}
        lines += [line | {"content": contents[line["id"]]} for line in prediction_rows(name, kept, rows, task.metric)]
        if (submission := task.submission(rows, [kept[row.id].prediction for row in rows])) is not None:
            suffix = "-" + re.sub(r"\W+", "_", name) if len(report.outcomes) > 1 else ""
            write_json(folder.path / f"submission{suffix}.json", submission)
    write_atomically(folder.path / "predictions.jsonl", json_lines(lines))
    folder.write_summary(report.summary)


def _table(report: Report) -> list[dict[str, Any]]:
    task = report.task
    return [
        {
            "id": row.id,
            "strategy": name,
            "score": found[row.id].score(task.metric),
            "instruction": row.instruction,
            "rewrite": found[row.id].rewrite,
            "answer": "" if found[row.id].failure else task.in_words(row, found[row.id].prediction),
            "reference": task.reference(row),
            "kind": report.kinds.get(row.id, ""),
            "ambiguous": row.ambiguous,
        }
        for row in report.rows
        if not row.private
        for name, found in _scored_entries(report).items()
    ]


def _trace(report: Report, change: str, row: Sample) -> dict[str, Any]:
    task, outcome = report.task, report.outcomes[report.subject][row.id]

    def sent(turns: Sequence[Turn]) -> dict[str, Any]:
        """As OpenAI's chat completions take them, which the UI knows how to show. The photos are small copies."""
        shown = turns if report.photos else [turn.without_images() for turn in turns]
        return {"messages": [turn.message(lambda image: address(image.preview())) for turn in shown]}

    tags = {"row": row.id} | ({"against your prompt": CHANGES[change]} if len(report.compared) > 1 else {})
    if (score := outcome.score(task.metric)) is not None:
        tags |= {"score": f"{100 * score:.0f}", "right answer": task.reference(row)[:250]}
    spans: list[Any] = []
    lessons = report.experience.lessons if report.experience else ()
    if applied := [one.text for one in lessons if one.id in outcome.lessons]:
        reworded = {"reworded as": outcome.by_rule[0]} if outcome.by_rule else {}
        spans.append(("lessons", {"instruction": row.instruction}, {"applied": applied} | reworded, None))
    for step in outcome.steps:
        inputs = sent(step.request.turns) | {"max_tokens": step.request.max_tokens} if step.request else {}
        outputs: dict[str, Any] = {"text": step.text} | ({"cut off": "true"} if step.cut_off else {})
        spans.append((step.name, inputs, outputs, step.usage))
    if (decision := outcome.decision) and decision.confidence is not None:
        found = {"answer": decision.guess or decision.text, "confidence": decision.confidence}
        spans.append(("whether to decline", found, {"status": decision.status, "reply": decision.text}, None))
        tags["status"] = decision.status
    answer = problem(outcome) or task.in_words(row, outcome.prediction)
    asked = sent((*row.history, *row.question.turns(row.instruction)))
    trace = {"inputs": asked, "answer": answer, "tags": tags, "spans": spans}
    return trace if score is None else trace | {"is_right": not report.is_wrong(row), "reference": task.reference(row)}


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
