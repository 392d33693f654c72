"""The `screen` command."""

import itertools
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
from evaluate.models.protocol import Failure
from evaluate.results import check_failures
from evaluate.tasks.protocol import Task
from optimize.screening import MOST_CALLS, Label, Screener, agreement
from optimize.strategies.direct import Prompt
from optimize.strategies.protocol import require_abilities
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
    task, models = settings.make_task(), make_models(settings, {}, teacher=settings.teacher)
    if settings.draft_answers and not task.answers_in_text:
        raise UserError(f"draft_answers needs written answers, which task={task.name} does not have. Leave it out.")
    data = load_rows(settings, task)
    task = task.fitted(data.samples)
    if settings.draft_answers and task.has_fields:
        raise UserError("draft_answers writes one answer a row, and these answers are objects. Leave it out.")
    rows = without_private(data.samples, models)
    folder = RunFolder(config, settings.output_dir, data_hashes(data.samples, task))
    _refuse_if_corrected(folder.path)
    facts, calls = {"rows": str(len(rows)), "output": str(folder.path)}, MOST_CALLS * len(rows)
    show_plan(settings, task, facts, models, {"teacher": Load(calls, rows, 100)})
    if settings.dry_run:
        return

    with Tracker(settings.mlflow, folder, task.name, config.described()) as tracker:
        with serving(settings, models, calls, folder.attempt) as pool:
            tracker.log_data(data.samples)
            teacher = pool.models["teacher"]
            drafting = None
            if settings.draft_answers:
                style = task.style(rows, bool(data.system))
                drafting = Prompt(system=data.system, template=style.frames[0], max_tokens=style.max_tokens)
                require_abilities("draft_answers", frozenset({"images"}), teacher.info(), "teacher")
            screener = Screener(teacher, task, drafting)
            parts = [rows[first : first + _ROWS_PER_TASK] for first in range(0, len(rows), _ROWS_PER_TASK)]
            found = list(itertools.chain(*pool.executor([partial(screener.labels, part) for part in parts])))
            tallies = pool.gateway.tallies()
        failures = [one for one in found if isinstance(one, Failure)]
        check_failures(failures, len(rows), settings.max_failed_share)
        labels, model = dict(zip((row.id for row in rows), found, strict=True)), teacher.info().name
        lines = [_line(data.as_read[s.id], labels.get(s.id), model, task, folder.path) for s in data.samples]
        _refuse_if_corrected(folder.path)  # meanwhile
        (folder.path / "screened.csv").unlink(missing_ok=True)  # so that a kill leaves no pair that differs
        write_atomically(folder.path / "screened.jsonl", json_lines(lines))
        write_atomically(folder.path / "screened.csv", csv_text(lines))
        pairs = [(row, label) for row, label in zip(rows, found, strict=True) if isinstance(label, Label)]
        types = Counter(label.ambiguity for _, label in pairs if label.ambiguous)
        agreed = agreement(pairs) if any(row.ambiguous for row in rows) else {}
        summary: dict[str, Any] = {"task": task.name, "rows": len(pairs), "failed": len(failures), "types": dict(types)}
        summary |= {"ambiguous": types.total(), "agreement": agreed, "cost": cost(tallies, began)}
        folder.write_summary(summary | {"run_id": tracker.run.id})
        figures = {name: value for name, value in agreed.items() if value is not None}
        tracker.log_results(summary, (), **{f"agreement/{name}": value for name, value in figures.items()})
        folder.finish()
    facts = {
        "ambiguous": f"{types.total()} of {len(pairs)} rows" + "".join(f", {n} {k}" for k, n in types.most_common()),
        "failed": f"{len(failures)} rows, which keep the labels that they had",
        "agreement": ", ".join(f"{name} {value:.2f}" for name, value in figures.items()) or "the rows had no labels",
        "next": f"correct the CSV, then: visual-o1 optimize {shlex.quote(f'data.path={folder.path}/screened.csv')}",
    }
    show_facts("Model-labelled", facts)
    say(f"\n{cost_sentence(summary['cost'])}")


def _refuse_if_corrected(folder: Path) -> None:
    """The two files are written from the same rows, so they differ once a person has saved either."""
    table, rows = folder / "screened.csv", folder / "screened.jsonl"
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
        if not (file := folder / "images" / image.digest[:8] / Path(image.name).name).exists():
            write_atomically(file, image.read())
        return Picture(file)

    row = row.with_images(copied)
    if not isinstance(label, Label):
        why = f"not screened: {label.message}" if label else "not screened: private"
        return to_row(row, folder, task) | {"reason": why}
    line = to_row(replace(row, ambiguous=label.ambiguous), folder, task)
    line |= {"ambiguity": label.ambiguity, "clear": label.clear, "reason": label.reason}
    line |= {"labels": f"model-labelled by {model}"}
    if label.answer:
        line |= task.write_target((label.answer,)) | {"labels": f"{line['labels']}, with a draft answer"}
    return line


main = command("screen", screen)
if __name__ == "__main__":
    main()
