"""The `screen` command."""

import json
import shlex
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evaluate.data.dataset import data_hashes
from evaluate.data.images import Picture
from evaluate.data.rows import to_row
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import csv_text, json_lines, write_atomically
from evaluate.models.protocol import Failure, Model
from evaluate.results import check_failures
from evaluate.tasks.protocol import Task
from optimize.screening import MOST_CALLS, Label, Screener, agreement
from optimize.strategies.direct import Prompt
from optimize.strategies.protocol import require_abilities
from pipelines.cluster.gateway import ModelPool
from pipelines.cluster.session import cost, make_models, serving, without_private
from pipelines.config.command import command
from pipelines.config.compose import Config
from pipelines.config.rows import load_rows
from pipelines.config.settings import RunSettings
from pipelines.report.figures import cost_sentence
from pipelines.report.plan import Load, show_plan
from pipelines.report.terminal import say, show_facts
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.tracker import Tracker

_ROWS_PER_TASK = 96
"""Enough rows for one Ray task to fill the teacher's batches."""
_REPLY_TOKENS = 100
"""About the length of a label with its reason and its clear wording."""
_Labels = dict[str, Label | Failure]
"""What the teacher made of each row that it saw, by the row's id."""


class ScreenSettings(RunSettings):
    teacher: dict[str, Any]
    draft_answers: bool


def screen(config: Config) -> None:
    """Have the teacher mark each row as ambiguous or not, with a type, a reason and a clear wording.

    visual-o1 screen data.path=rows.csv teacher=openai teacher.name=gpt-6.2-sol output_dir=screened
    visual-o1 screen data.path=questions.csv draft_answers=true
    """
    began = time.monotonic()
    settings = config.checked(ScreenSettings)
    task = settings.make_task()
    models = make_models(settings, {}, teacher=settings.teacher)
    if settings.draft_answers and not task.answers_in_text:
        raise UserError(f"draft_answers needs written answers, which task={task.name} does not have. Leave it out.")
    data = load_rows(settings, task)
    task = task.fitted(data.samples)
    if settings.draft_answers and task.has_fields:
        raise UserError("draft_answers writes one answer a row, and these answers are objects. Leave it out.")
    rows = without_private(data.samples, models)
    folder = RunFolder(config, settings.output_dir, data_hashes(data.samples, task))
    _refuse_if_corrected(folder.path)
    calls = MOST_CALLS * len(rows)
    facts = {"rows": str(len(rows)), "output": str(folder.path)}
    show_plan(settings, task, facts, models, {"teacher": Load(calls, rows, _REPLY_TOKENS)})
    if settings.dry_run:
        return

    with Tracker(settings.mlflow, folder, task.name, config.described()) as tracker:
        with serving(settings, models, calls, folder.attempt) as pool:
            tracker.log_data(data.samples)
            teacher = pool.models["teacher"]
            drafting = _drafting_prompt(task, rows, data.system, teacher) if settings.draft_answers else None
            labels = _label(Screener(teacher, task, drafting), rows, pool)
            tallies = pool.gateway.tallies()
        failures = [label for label in labels.values() if isinstance(label, Failure)]
        check_failures(failures, len(rows), settings.max_failed_share)
        model = teacher.info().name
        lines = [_line(data.as_read[row.id], labels.get(row.id), model, task, folder.path) for row in data.samples]
        _write_rows(lines, folder.path)
        summary = _summary(task, rows, labels) | {"cost": cost(tallies, began)}
        folder.write_summary(summary | {"run_id": tracker.run.id})
        tracker.log_results(summary, (), **{f"agreement/{name}": value for name, value in _agreement(summary).items()})
        folder.finish()
    _show_ending(summary, folder.path)


def _drafting_prompt(task: Task, rows: list[Sample], system: str, teacher: Model) -> Prompt:
    require_abilities("draft_answers", frozenset({"images"}), teacher.info(), "teacher")
    style = task.style(rows, bool(system))
    return Prompt(system=system, template=style.frames[0], max_tokens=style.max_tokens)


def _label(screener: Screener, rows: list[Sample], pool: ModelPool) -> _Labels:
    parts = [rows[first : first + _ROWS_PER_TASK] for first in range(0, len(rows), _ROWS_PER_TASK)]
    results = pool.executor([partial(screener.labels, part) for part in parts])
    labels = [label for result in results for label in result]
    return {row.id: label for row, label in zip(rows, labels, strict=True)}


def _write_rows(lines: list[dict[str, Any]], folder: Path) -> None:
    _refuse_if_corrected(folder)  # someone may have saved one of them while the teacher worked
    (folder / "screened.csv").unlink(missing_ok=True)  # so that a kill leaves no pair that differs
    write_atomically(folder / "screened.jsonl", json_lines(lines))
    write_atomically(folder / "screened.csv", csv_text(lines))


def _summary(task: Task, rows: list[Sample], labels: _Labels) -> dict[str, Any]:
    results = [(row, labels[row.id]) for row in rows]
    labelled = [(row, label) for row, label in results if isinstance(label, Label)]
    types = Counter(label.ambiguity for _, label in labelled if label.ambiguous)
    had_labels = any(row.ambiguous for row in rows)
    return {
        "task": task.name,
        "rows": len(labelled),
        "failed": len(rows) - len(labelled),
        "types": dict(types),
        "ambiguous": types.total(),
        "agreement": agreement(labelled) if had_labels else {},
    }


def _agreement(summary: dict[str, Any]) -> dict[str, float]:
    """Returns those measures of agreement with the rows' own labels that could be taken."""
    return {name: value for name, value in summary["agreement"].items() if value is not None}


def _show_ending(summary: dict[str, Any], folder: Path) -> None:
    types = [f"{count} {name}" for name, count in Counter(summary["types"]).most_common()]
    measures = [f"{name} {value:.2f}" for name, value in _agreement(summary).items()]
    data_key = shlex.quote(f"data.path={folder}/screened.csv")
    facts = {
        "ambiguous": ", ".join([f"{summary['ambiguous']} of {summary['rows']} rows", *types]),
        "failed": f"{summary['failed']} rows, which keep the labels that they had",
        "agreement": ", ".join(measures) or "the rows had no labels",
        "next": f"correct the CSV, then: visual-o1 optimize {data_key}",
    }
    show_facts("Model-labelled", facts)
    say(f"\n{cost_sentence(summary['cost'])}")


def _refuse_if_corrected(folder: Path) -> None:
    """The two files are written from the same rows, so they differ once a person has saved either."""
    table = folder / "screened.csv"
    rows = folder / "screened.jsonl"
    if not table.exists():
        return
    try:
        written = csv_text([json.loads(line) for line in rows.read_bytes().splitlines()]).encode()
    except (OSError, ValueError, TypeError, AttributeError):
        written = None
    if written != table.read_bytes():
        raise UserError(
            f"{table} or {rows.name} was changed after screen wrote it, and this run would overwrite your "
            "corrections. Give that file to optimize as data.path, or choose another output_dir."
        )


def _line(row: Sample, label: Label | Failure | None, model: str, task: Task, folder: Path) -> dict[str, Any]:
    """The images are copied, so that the folder can be handed to whoever corrects the labels."""

    def copied(image: Picture) -> Picture:
        file = folder / "images" / image.digest[:8] / Path(image.name).name
        if not file.exists():
            write_atomically(file, image.read())
        return Picture(file)

    row = row.with_images(copied)
    if not isinstance(label, Label):
        why = f"not screened: {label.message}" if label else "not screened: private"
        return to_row(row, folder, task) | {"reason": why}
    line = to_row(replace(row, ambiguous=label.ambiguous), folder, task)
    line |= {"ambiguity": label.ambiguity, "clear": label.clear, "reason": label.reason}
    line["labels"] = f"model-labelled by {model}"
    if label.answer:
        line |= task.write_target((label.answer,))
        line["labels"] += ", with a draft answer"
    return line


main = command("screen", screen)
if __name__ == "__main__":
    main()
