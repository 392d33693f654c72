"""The `evaluate` command."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluate.data.dataset import Photos, fingerprint, load, require_targets
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.protocol import Failure, Model
from evaluate.predictions import read_predictions
from evaluate.results import (
    Outcome,
    Outcomes,
    check_failures,
    prediction_rows,
    score_baselines,
    score_predictions,
    scoreboard,
)
from evaluate.tasks.protocol import Task
from optimize.experience import Experience
from optimize.strategies.protocol import Strategy, require_abilities
from pipelines.runtime import tables
from pipelines.runtime.command import command
from pipelines.runtime.config import Config, build, flattened
from pipelines.runtime.folder import RunFolder
from pipelines.runtime.session import cost, make_models, model_lines, serving
from pipelines.runtime.settings import RunSettings, student_for
from pipelines.runtime.terminal import say, show_facts
from pipelines.runtime.tracking import Tracker

log = logging.getLogger("pipelines")


class Settings(RunSettings):
    strategies: list[str]
    experience: Path | None
    predictions: Path | None
    keep_seen: bool


def evaluate(config: Config) -> None:
    """Score strategies, a frozen experience or a file of predictions, all on the same rows.

    visual-o1 evaluate experience=experience.json strategies=[direct] data.path=rows.csv data.split=test
    visual-o1 evaluate predictions=answers.jsonl data.path=rows.csv
    """
    began = time.monotonic()
    settings = config.checked(Settings)
    task = settings.make_task()
    experience = Experience.load(settings.experience) if settings.experience else None
    strategies = _strategies(config, settings, task, experience)
    student = student_for(experience, config) if experience else settings.student
    models = make_models(settings, task, **({"student": student} if strategies else {}))
    unseen: Photos = "unused" if settings.data.split == "all" else "if there"  # their bytes bear on the splits
    data = load(task, settings.data, settings.seed, settings.cache_dir, "needed" if strategies else unseen)
    require_targets(data, task)
    rows = _unseen(data.samples, experience) if experience and not settings.keep_seen else data.samples
    given = read_predictions(settings.predictions, task, rows) if settings.predictions else {}
    given = {f"predictions: {name}" if name in strategies else name: one for name, one in given.items()}
    contents = {"data_hash": fingerprint(rows, task), "scored_hash": digest([repr(strategies), repr(task), given])}
    folder = RunFolder("evaluate", config, settings.output_dir, contents)
    calls = len(rows) * (sum(strategy.max_calls for strategy in strategies.values()) or len(given) + 1)
    if models:
        show_facts("Plan", {"rows": str(len(rows)), "calls": f"at most {calls:,}", **model_lines(models)})
    for warning in task.warnings(rows):
        log.warning("%s", warning)

    tags = {"command": "evaluate", "task": task.name, "data_hash": contents["data_hash"]}
    with Tracker(settings.mlflow, folder, tags, dict(flattened(config.values | {"student": student}))) as tracker:
        if models:
            with serving(settings, task, models, calls) as (bench, served):
                for name, strategy in strategies.items():
                    require_abilities(name, strategy, bench.student.info())
                if experience:
                    experience.check_student(bench.student.info())
                tracker.wait()
                outcomes = dict(zip(strategies, bench.score(list(strategies.values()), rows), strict=True))
                outcomes |= {name: _scored(task, rows, one, bench.judge) for name, one in given.items()}
                baselines, tallies = score_baselines(task, rows, bench.judge), served.tallies()
        else:
            outcomes = {name: _scored(task, rows, one, None) for name, one in given.items()}
            baselines, tallies = score_baselines(task, rows, None), {}
        for name in strategies:
            check_failures(
                [o.failure for o in outcomes[name].values() if o.failure], len(rows), settings.max_failed_share
            )
        summary = {
            **scoreboard(task, rows, outcomes, baselines),
            "left_out": len(data.samples) - len(rows),
            "cost": cost(tallies, time.monotonic() - began),
            "run_id": tracker.run_id,
        }
        folder.write_results(
            summary, [r for n, o in outcomes.items() for r in prediction_rows(n, o, rows, task.metric)]
        )
        tracker.log_results(folder, summary)
    tables.show_results("Results", summary)
    tables.show_cost(summary["cost"])
    say(f"The files are in {folder.path}")


def _strategies(config: Config, settings: Settings, task: Task, experience: Experience | None) -> dict[str, Strategy]:
    names = settings.strategies or ([] if experience or settings.predictions else ["direct"])
    prompt = settings.prompt.read(task)
    strategies = {name: build(name, config.option("strategy", name), prompt=prompt) for name in names}
    if experience and experience.task != task.name:
        raise UserError(f"{settings.experience} was learned for another task. Add task={experience.task}.")
    return strategies | ({"experience": experience.strategy} if experience else {})


def _unseen(samples: Sequence[Sample], experience: Experience) -> list[Sample]:
    seen = set(experience.source.learned_from)
    rows = [sample for sample in samples if not any(image.digest in seen for image in sample.images)]
    if not rows:
        raise UserError("The experience learned from all of these images. Use data.split=test, or keep_seen=true.")
    if len(rows) < len(samples):
        log.info("%d rows are left out, since the experience learned from their images.", len(samples) - len(rows))
    return rows


def _scored(task: Task, rows: Sequence[Sample], predictions: dict[str, Any], judge: Model | None) -> Outcomes:
    have = [row for row in rows if row.id in predictions]
    missing = Outcome(failure=Failure("unavailable", "the file has no prediction for this row"))
    return {row.id: missing for row in rows} | score_predictions(task, have, [predictions[r.id] for r in have], judge)


main = command("evaluate", evaluate)
if __name__ == "__main__":
    main()
