"""The `evaluate` command."""

import sys
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from evaluate.comparison import comparison
from evaluate.data.dataset import Photos, fingerprint, load, require_targets
from evaluate.data.sample import Sample, target_rows
from evaluate.data.splits import with_training_rows
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models import LocalModel, Model
from evaluate.models.protocol import Failure
from evaluate.predictions import read_predictions
from evaluate.results import Outcome, Outcomes, compare, score_baselines, score_predictions, scoreboard
from evaluate.tasks.protocol import Helpers, Task
from optimize.learning.arms import averaged, last_experiences, over_seeds
from optimize.learning.protocol import Problem
from optimize.scoring import score_within
from optimize.selection.verdict import judge_test, slice_rows
from optimize.strategies.direct import Direct
from optimize.strategies.protocol import DISAMBIGUATOR, Strategy, require_abilities
from pipelines.cluster.session import cost, evaluator_of, make_models, serving, without_private
from pipelines.config.command import command
from pipelines.config.compose import Config, flattened
from pipelines.config.entries import EvaluateSettings, Sources, strategies_of
from pipelines.config.settings import student_for, with_task_of
from pipelines.report import tables
from pipelines.report.page import Report
from pipelines.report.plan import Load, show_plan
from pipelines.report.terminal import say
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.outputs import publish
from pipelines.tracking.store import Tracker

if TYPE_CHECKING:
    from pipelines.cluster.gateway import Served


@dataclass(frozen=True, slots=True)
class _Scored:
    rows: list[Sample]
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    framed: Outcomes | None = None
    """The experience's frame alone, for the verdict."""
    seeds: dict[str, Any] = field(default_factory=dict)


def evaluate(config: Config) -> None:
    """Score and compare strategies, a frozen experience, adapters or a file of predictions, all on the same rows.

    visual-o1 evaluate strategies=[direct,cot,instantial] experience=experience.json data.path=rows.csv
    visual-o1 evaluate strategies=[direct] adapter=run/adapter data.path=rows.csv
    visual-o1 evaluate experiment=budgets data.path=rows.csv
    visual-o1 evaluate predictions=answers.jsonl data.path=rows.csv
    """
    began = time.monotonic()
    settings = config.checked(EvaluateSettings)
    sources = Sources.read(settings)
    if sources.experience:
        config = with_task_of(sources.experience, config)
        settings = config.checked(EvaluateSettings)
    task = settings.make_task()
    strategies = strategies_of(config, settings, task, sources)
    models, student = _models(config, settings, task, sources, strategies)

    unseen: Photos = "if there" if task.uses_photos_to_score or settings.data.split != "all" else "unused"
    data = load(task, settings.data, settings.seed, settings.cache_dir, "needed" if strategies else unseen)
    if settings.predictions or settings.arms or any(row.target is not None for row in data.samples):
        require_targets(data, task)
    rows, train = data.samples, list[Sample]()
    if settings.arms:
        rows = with_training_rows(rows, settings.seed)
        train, rows = [row for row in rows if row.split == "train"], [row for row in rows if row.split != "train"]
    if settings.arms and sum(not r.private for r in target_rows(train)) < max(a.rounds for a in settings.arms.values()):
        raise UserError("arms need a training row for each round. Add rows, or use data.split=all.")
    rows = rows if settings.keep_seen else sources.unseen(rows)
    rows = without_private(rows, {role: model for role, model in models.items() if role != "teacher"})
    task, slices = task.fitted(rows + train), slice_rows(rows, settings.gate.slices)
    given = read_predictions(settings.predictions, task, rows) if settings.predictions else {}
    given = {f"predictions: {name}" if name in strategies else name: one for name, one in given.items()}
    adapters = [card.run_id for _, card in sources.adapters.values()]
    scored_hash = digest([[getattr(s, "model_dump", dict)() for s in strategies.values()], task.fingerprint(), given])
    contents = {"data_hash": fingerprint(rows, task), "scored_hash": scored_hash, "adapter_runs": adapters}
    folder = RunFolder("evaluate", config, settings.output_dir, contents)
    per_row = sum(task.most_calls(one.max_calls) for one in strategies.values())
    calls = len(rows) * (per_row + settings.seeds * len(settings.arms) * task.most_calls(2) or len(given) + 1)
    rounds = settings.seeds * sum(arm.rounds for arm in settings.arms.values())
    loads = {"others": Load(calls, rows, 64), "teacher": Load(settings.reflection.most_calls(rounds), train, 300)}
    if models or settings.dry_run:
        show_plan(settings, task, {"rows": str(len(rows)), "output": str(folder.path)}, models, loads)
    if settings.dry_run:
        return

    tags = {"command": "evaluate", "task": task.name, "data_hash": fingerprint(rows, task)}
    with Tracker(settings.mlflow, folder, tags, dict(flattened(config.values | {"student": student}))) as tracker:
        if models:
            with serving(settings, models, calls) as served:
                tracker.wait()
                scored = _score(settings, task, served, sources, strategies, rows, train)
                baselines = _add_given(task, scored, given, served.models)
                tallies = served.tallies()
        else:
            scored, tallies = _Scored(rows), {}
            baselines = _add_given(task, scored, given, {})
        summary = {
            **scoreboard(task, scored.rows, scored.outcomes, baselines),
            "comparison": comparison(scored.outcomes, scored.rows, task.metric),
            **({"seeds": scored.seeds} if scored.seeds else {}),
            "left_out": len(data.samples) - len(scored.rows),
            "cost": cost(tallies, time.monotonic() - began),
            "run_id": tracker.run_id,
        }
        subject = _subject(task, scored)
        summary |= _verdict(settings, task, scored, baselines, slices, subject, summary["comparison"])
        text = sources.experience.text() if sources.experience else ""
        shown = subject, settings.report.photos, text, scored.framed
        publish(Report(summary, task, scored.rows, scored.outcomes, *shown), folder, tracker)
    tables.show_evaluation(summary)
    say(f"The report and the other files are in {folder.path}")


def _models(
    config: Config, settings: EvaluateSettings, task: Task, sources: Sources, strategies: dict[str, Strategy]
) -> tuple[dict[str, Model], dict[str, Any]]:
    """By role, and the student's settings. Each adapter is a role of its own."""
    student, judge = settings.student, settings.judge if task.needs_judge else None
    if not strategies:
        return make_models(settings, {}, judge=judge), student
    if sources.experience:
        student = student_for(sources.experience.own_student, config)
    elif sources.adapters:
        student = student_for(next(iter(sources.adapters.values()))[1].own_student, config)
    roles = {"student": student if set(strategies) - set(sources.adapters) else None}
    if sources.adapters and not isinstance(make_models(settings, {}, student=student)["student"], LocalModel):
        raise UserError("adapter needs a local student: the one that it was trained on. Leave student out.")
    roles |= {name: student | {"adapter": folder} for name, (folder, _) in sources.adapters.items()}
    roles |= {"disambiguator": settings.disambiguator, "decider": settings.decider, "judge": judge}
    roles |= {"teacher": settings.teacher if settings.arms else None}
    return make_models(settings, task.helpers(settings.cache_dir), **roles), student


def _score(
    settings: EvaluateSettings,
    task: Task,
    served: "Served",
    sources: Sources,
    strategies: dict[str, Strategy],
    rows: list[Sample],
    train: list[Sample],
) -> _Scored:
    if not strategies:
        return _Scored(rows)
    evaluators = {role: evaluator_of(settings, task, served, role) for role in served.models}
    entries = {
        name: (evaluators[name if name in sources.adapters else "student"], one) for name, one in strategies.items()
    }
    for name, (evaluator, strategy) in entries.items():
        require_abilities(name, strategy.needs, evaluator.student.info())
    if DISAMBIGUATOR in served.models:
        require_abilities("Each strategy", frozenset({"images"}), served.models[DISAMBIGUATOR].info(), DISAMBIGUATOR)
    all_entries: dict[Any, Any] = dict(entries)
    if sources.experience:
        sources.experience.check_student(served.models["student"].info())
        if "direct" in strategies:
            all_entries["framed", 0] = evaluators["student"], Direct(prompt=sources.experience.strategy.prompt)
    for name, arm in settings.arms.items():
        learner = replace(evaluators["student"], student=served.models.get(DISAMBIGUATOR, served.models["student"]))
        problem = Problem(settings.params(task), learner, served.models["teacher"], train, [], lambda: sys.maxsize)
        all_entries |= {
            (name, n): (evaluators["student"], one) for n, one in enumerate(last_experiences(problem, arm), 1)
        }
    capped = settings.budget.student_calls or settings.budget.tokens or settings.budget.money
    found, rows = score_within(list(all_entries.values()), rows, served.calls_left if capped else None)
    by_key = dict(zip(all_entries, found, strict=True))
    chains = {
        name: [o for key, o in by_key.items() if key[0] == name and key[1] and key not in entries]
        for name in settings.arms
    }
    outcomes = {name: by_key[name] for name in entries} | {name: averaged(seeds) for name, seeds in chains.items()}
    seeds = {name: over_seeds(one, by_key["direct"], rows, task.metric) for name, one in chains.items()}
    return _Scored(rows, outcomes, by_key.get(("framed", 0)), seeds)


def _add_given(task: Task, scored: _Scored, given: dict[str, dict[str, Any]], helpers: Helpers) -> dict[str, Outcomes]:
    """Scores the predictions from a file. Returns the baselines."""
    missing = Outcome(failure=Failure("unavailable", "the file has no prediction for this row"))
    for name, predictions in given.items():
        have = [row for row in scored.rows if row.id in predictions]
        found = score_predictions(task, have, [predictions[row.id] for row in have], helpers)
        scored.outcomes[name] = {row.id: missing for row in scored.rows} | found
    return score_baselines(task, scored.rows, helpers) if scored.rows[0].target is not None else {}


def _subject(task: Task, scored: _Scored) -> str:
    """What the verdict is about: the experience, or else whatever leads direct the most."""
    others = [name for name in scored.outcomes if name != "direct"]
    if "experience" in others or len(others) == len(scored.outcomes) or not others:
        return "experience" if "experience" in others else next(iter(scored.outcomes))

    def lead(name: str) -> float:
        found = compare(scored.outcomes[name], scored.outcomes["direct"], target_rows(scored.rows), task.metric)
        return found.value if found else 0.0

    return max(others, key=lead)


def _verdict(
    settings: EvaluateSettings,
    task: Task,
    scored: _Scored,
    baselines: dict[str, Outcomes],
    slices: dict[str, list[Sample]],
    subject: str,
    table: dict[str, Any],
) -> dict[str, Any]:
    """None without direct. The best of several strategies is proven only by its corrected p-value."""
    if "direct" not in scored.outcomes or subject == "direct" or scored.rows[0].target is None:
        return {}
    direct, framed = scored.outcomes["direct"], scored.framed if subject == "experience" else None
    outcomes = {"selected": scored.outcomes[subject], "direct": direct, "framed": framed or direct}
    outcomes |= {name: found for name, found in baselines.items() if name not in task.ceilings}
    verdict = judge_test(outcomes, scored.rows, slices, task.metric, settings.gate.tolerance)
    kind = "ambiguous" if any(row.ambiguous for row in scored.rows) else "general"
    picked = subject != "experience" and len(scored.outcomes) > 2
    if picked and verdict.gain == "proven" and (p := table[subject][kind]["p_corrected"] or 0) > 0.05:
        doubt = f"It is the best of {len(scored.outcomes) - 1} entries, and corrected for that, p is {p:.2f}."
        verdict = replace(verdict, gain="unproven", doubt=doubt)
    return {"verdict": verdict.as_json() | {"subject": subject}}


main = command("evaluate", evaluate)
if __name__ == "__main__":
    main()
