"""The `evaluate` command: read and check, plan, score every entry on the same rows, compare, and record."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from evaluate.files import read_json
from evaluate.mistakes import kinds_by_row
from optimize.experience import FILES
from optimize.strategies.direct import Direct
from pipelines.cluster.gateway import ModelPool
from pipelines.cluster.session import cost, serving
from pipelines.config.command import command
from pipelines.config.compose import Config
from pipelines.evaluation.forecast import most_calls, show_forecast
from pipelines.evaluation.inputs import read_inputs
from pipelines.evaluation.scoring import Scores, score_entries
from pipelines.evaluation.summary import Comparison
from pipelines.report.deployment import deployment
from pipelines.report.ending import RunResult, show_evaluation
from pipelines.report.record import Report
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.outputs import publish
from pipelines.tracking.tracker import Tracker

REGRESSED = 3
"""The exit status where the scores have fallen behind the baseline's."""


class Evaluation:
    def __init__(self, config: Config, in_memory: Iterable[Any] | None = None) -> None:
        """Settles all that takes no model. The rows `in_memory` take the place of data.path."""
        self._began = time.monotonic()
        self._inputs = read_inputs(config, in_memory)
        self._folder = RunFolder(self._inputs.config, self._inputs.settings.output_dir, self._inputs.hashes)

    def run(self) -> RunResult:
        inputs = self._inputs
        settings = inputs.settings
        folder = self._folder
        if inputs.models or settings.dry_run:
            show_forecast(inputs, folder.path)
        if settings.dry_run:
            return RunResult({}, folder.path)

        with_real_student = replace(inputs.config, values=inputs.config.values | {"student": inputs.student})
        with Tracker(settings.mlflow, folder, inputs.task.name, with_real_student.described()) as tracker:
            with self._serving() as pool:
                tracker.log_data(inputs.rows + inputs.train)  # so a bad store is found before any work is paid for
                scores = score_entries(inputs, pool)
                kinds = kinds_by_row(inputs.task, inputs.rows)
                summary = Comparison(inputs, scores, pool.models if pool else {}, kinds).summary()
                summary["cost"] = cost(pool.gateway.tallies() if pool else {}, self._began)
                summary["run_id"] = tracker.run.id
            if scores.seeds:
                summary["seeds"] = scores.seeds
            subject = summary["subject"]
            photos = settings.report.photos
            report = Report(summary, inputs.task, scores.rows, scores.outcomes, subject, photos, kinds=kinds)
            if subject in inputs.sources.experiences:
                report = self._with_what_to_deploy(report, scores)
            publish(report, tracker)
            if not scores.cap:  # else the same command goes on, with a higher cap
                folder.finish()
        return RunResult(read_json(folder.path / "summary.json"), folder.path)

    @contextmanager
    def _serving(self) -> Iterator[ModelPool | None]:
        """Files of predictions may need no model at all, and then no cluster starts."""
        inputs = self._inputs
        if not inputs.models:
            yield None
            return
        # Any run may be the baseline of a later one, so it asks afresh.
        with serving(inputs.settings, inputs.models, most_calls(inputs), self._folder.attempt) as pool, pool.afresh():
            yield pool

    def _with_what_to_deploy(self, report: Report, scores: Scores) -> Report:
        """Adds the subject's experience to its report. If the verdict advises the frame alone, that is saved."""
        inputs = self._inputs
        experience = inputs.sources.experiences[report.subject]
        reference = inputs.sources.references[report.subject]
        report = replace(report, framed=scores.frames.get(report.subject))
        if report.summary.get("verdict", {}).get("action") == "deploy frame":
            experience = experience.changed(strategy=Direct(prompt=experience.strategy.prompt))
            reference = self._folder.path / FILES["framed"]
            experience.save(reference)
            outcomes = scores.outcomes | {"framed": scores.frames[report.subject]}
            report = replace(report, outcomes=outcomes, subject="framed")
        report.summary["deployment"] = deployment(inputs.params.prompt, experience, reference, inputs.models)
        return replace(report, experience=experience)


def evaluate(config: Config) -> None:
    """Score and compare strategies, experiences, adapters or files of predictions, all on the same rows.

    visual-o1 evaluate strategies=[direct,cot,instantial] experience=experience.json data.path=rows.csv
    visual-o1 evaluate experience=[champion,edited.yaml] data.path=rows.csv
    visual-o1 evaluate experience=experience.json baseline=last_week data.path=rows.csv   # exits with 3 on a regression
    visual-o1 evaluate strategies=[direct] adapter=run/adapter data.path=rows.csv
    visual-o1 evaluate experiment=budgets data.path=rows.csv
    visual-o1 evaluate predictions=answers.jsonl data.path=rows.csv
    """
    result = Evaluation(config).run()
    if result.summary:
        show_evaluation(result.summary, result.output_dir)
    if result.summary.get("regression", {}).get("regressed"):
        sys.exit(REGRESSED)


main = command("evaluate", evaluate)
if __name__ == "__main__":
    main()
