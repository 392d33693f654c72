"""The `optimize` command."""

import os
import shlex
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pydantic import Field

from evaluate.comparison import comparison
from evaluate.data.dataset import fingerprint, load, require_targets
from evaluate.data.sample import target_rows
from evaluate.data.splits import with_training_rows
from evaluate.errors import UserError
from evaluate.files import digest, json_lines, write_atomically
from evaluate.models import Model
from evaluate.results import score_baselines, scoreboard, summarise
from evaluate.tasks.protocol import Task
from optimize.experience import Experience, Source
from optimize.learning.protocol import Findings, Hyperparameters, Method, Problem, SearchLimits
from optimize.scoring import Evaluator, score_within
from optimize.selection.leaderboard import Candidate
from optimize.selection.plan import Plan, make_plan
from optimize.selection.verdict import Verdict, judge_test, slice_rows
from optimize.strategies.direct import Direct
from optimize.strategies.protocol import require_abilities
from pipelines.cluster.session import cost, evaluator_of, make_models, serving, without_private
from pipelines.config.command import command
from pipelines.config.compose import Config, build, flattened
from pipelines.config.settings import ScoringSettings
from pipelines.report import tables
from pipelines.report.page import Report
from pipelines.report.plan import Load, show_plan
from pipelines.report.terminal import say, show_facts
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.outputs import publish
from pipelines.tracking.registry import log_candidates, register
from pipelines.tracking.store import Tracker, absolute, explaining, without_password

if TYPE_CHECKING:
    from pipelines.cluster.gateway import Served


class Settings(ScoringSettings):
    method: dict[str, Any]
    rounds: int = Field(ge=1)
    search: SearchLimits


def optimize(config: Config) -> None:
    """Learn an experience, select it on held-out rows, test it once, and freeze it.

    visual-o1 optimize data.path=rows.csv
    visual-o1 optimize task=ris data.path=refcoco+.jsonl
    visual-o1 optimize method=paper rounds=5 teacher=openai teacher.name=gpt-4o dry_run=true
    """
    began = time.monotonic()
    settings = config.checked(Settings)
    task, method = settings.make_task(), build("method", settings.method)
    params = settings.params(task, rounds=settings.rounds, search=settings.search)
    judge = settings.judge if task.needs_judge else None
    scorers = make_models(settings, task.helpers(settings.cache_dir), student=settings.student, judge=judge)
    models = scorers | make_models(settings, {}, teacher=settings.teacher)
    data = load(task, settings.data, settings.seed, settings.cache_dir)
    require_targets(data, task)
    rows = without_private(with_training_rows(data.samples, settings.seed), scorers)
    task, slices = task.fitted(rows), slice_rows(rows, settings.gate.slices)
    plan = make_plan(method, params, task, rows, settings.budget.student_calls)
    data_hash = fingerprint(rows, task)
    contents = {"data_hash": data_hash, "prompt_hash": digest([params.prompt.model_dump(), task.fingerprint()])}
    folder = RunFolder("optimize", config, settings.output_dir, contents)
    _show_plan(settings, task, plan, models, folder)
    if settings.dry_run:
        return

    tags = {"command": "optimize", "task": task.name, "data_hash": data_hash}
    with Tracker(settings.mlflow, folder, tags, dict(flattened(config.values)) | contents) as tracker:
        with serving(settings, models, plan.student_calls) as served:
            tracker.wait()
            evaluator = evaluator_of(settings, task, served)
            capped = bool(settings.budget.tokens or settings.budget.money)
            findings = _learn(method, params, plan, evaluator, served, capped)
            served.limit_student(plan.student_calls)
            chosen = {
                "direct": findings.leaderboard.direct,
                "framed": findings.leaderboard.framed,
                "selected": findings.selected,
            }
            found, test = score_within(
                [(evaluator, one.strategy) for one in chosen.values()],
                plan.splits["test"],
                served.calls_left if capped else None,
            )
            outcomes = dict(zip(chosen, found, strict=True))
            baselines = score_baselines(task, test, evaluator.helpers)
            tallies, student = served.tallies(), evaluator.student.info().identity

        rivals = {name: found for name, found in baselines.items() if name not in task.ceilings}
        verdict = judge_test(outcomes | rivals, test, slices, task.metric, settings.gate.tolerance)
        tested = {kind: one["score"] for kind, one in summarise(outcomes["selected"], test, task).items()}
        seen = tuple(sorted({image.digest for row in rows if row.split != "test" for image in row.images}))

        def freeze(candidate: Candidate) -> Experience:
            scores: dict[str, Any] = {
                "metric": task.metric,
                "validation": findings.leaderboard.standing(candidate).scores(),
            }
            scores |= {"test": tested, "gain": verdict.gain} if candidate is findings.selected else {}
            source = Source(
                run_id=tracker.run_id, candidate=candidate.name, data_hash=data_hash, scores=scores, learned_from=seen
            )
            return Experience(
                task=task.name,
                task_settings=task.model_dump(include=set(task.frozen_keys)),
                strategy=candidate.strategy,
                needs=tuple(sorted(candidate.strategy.needs)),
                student=student,
                source=source,
            )

        experience = freeze(findings.selected)
        summary = {
            **scoreboard(task, test, outcomes, baselines),
            "verdict": verdict.as_json(),
            "comparison": comparison(outcomes, test, task.metric),
            **_learning(findings),
            "cost": cost(tallies, time.monotonic() - began),
            "run_id": tracker.run_id,
        }
        experience.save(folder.path / "experience.json")
        write_atomically(folder.path / "reflections.jsonl", json_lines(map(asdict, findings.reflections)))
        learned = experience.text(), outcomes["framed"], findings.reflections
        publish(Report(summary, task, test, outcomes, "selected", settings.report.photos, *learned), folder, tracker)
        with explaining(settings.mlflow.uri):
            log_candidates(tracker, findings, freeze)
            prompt_uri = register(tracker, experience, summary["verdict"]["text"], verdict.champion)
    _show_end(summary, verdict, experience, prompt_uri, folder, settings)


def _learn(
    method: Method, params: Hyperparameters, plan: Plan, evaluator: Evaluator, served: "Served", capped: bool
) -> Findings:
    teacher, direct = served.models["teacher"], Direct(prompt=params.prompt)
    require_abilities(f"task={evaluator.task.name}", direct.needs, evaluator.student.info())
    if params.teaching.form == "guided" and not teacher.info().abilities.start:
        raise UserError("reflection.form=guided needs a teacher whose reply can be started. Use form=free.")
    served.limit_student(plan.learning_calls, kept=plan.test_calls)
    train, validation = plan.splits["train"], plan.splits["validation"]
    if capped:  # one row tells what a call costs
        evaluator.score([direct], validation[:1])
    return method.learn(Problem(params, evaluator, teacher, train, validation, lambda: int(served.calls_left())))


def _learning(findings: Findings) -> dict[str, Any]:
    standings = {candidate: findings.leaderboard.standing(candidate) for candidate in findings.leaderboard.candidates}
    return {
        "selected": findings.selected.name,
        "candidates": [
            {
                "name": c.name,
                "kind": c.kind,
                **s.scores(),
                "calls_spent": findings.leaderboard.spent.get(c),
                "note": s.note,
            }
            for c, s in standings.items()
        ],
        "reflections": {
            "rounds": len(findings.reflections),
            "accepted": sum(one.status == "accepted" for one in findings.reflections),
            "summarised": sum(bool(one.before_summary) for one in findings.reflections),
        },
        **findings.details,
    }


def _show_plan(settings: Settings, task: Task, plan: Plan, models: dict[str, Model], folder: RunFolder) -> None:
    facts = {
        name: f"{len(rows)} rows, {sum(r.ambiguous for r in rows)} ambiguous, in {len({r.group for r in rows})} groups"
        for name, rows in plan.splits.items()
    }
    facts["test"] += f"; {plan.test_calls:,} student calls are kept for them"
    rows = [row for split in plan.splits.values() for row in split]
    taught = [row for row in target_rows(plan.splits["train"]) if not row.private]
    teacher_calls = min(n for n in (plan.teacher_calls, settings.budget.teacher_calls) if n is not None)
    loads = {"teacher": Load(teacher_calls, taught, 300), "others": Load(plan.student_calls, rows)}
    show_plan(settings, task, facts | {"output": str(folder.path)}, models, loads)


def _show_end(
    summary: dict[str, Any],
    verdict: Verdict,
    experience: Experience,
    prompt_uri: str,
    folder: RunFolder,
    settings: Settings,
) -> None:
    tables.show_candidates(summary)
    tables.show_seeds("Each chain's last experience, on validation", summary.get("seeds", {}))
    tables.show_results("Test", summary)
    if "stopped" in summary:
        say(f"Learning ended early, with the best so far: {summary['stopped']}", "yellow")
    tables.show_verdict(summary["verdict"])
    say(f"\nFrozen prompt: {summary['selected']}", "bold")
    say(experience.text())
    tables.show_cost(summary["cost"])
    python, uri = (
        shlex.quote(sys.executable.removeprefix(os.getcwd() + os.sep)),
        without_password(absolute(settings.mlflow.uri)),
    )
    ui = f"MLFLOW_DISABLE_TELEMETRY=true {python} -m mlflow ui --workers 1 --backend-store-uri {shlex.quote(uri)}"
    store = shlex.quote(f"mlflow.uri={uri}")
    steps = {
        "report": str(folder.path / "report.html"),
        "files": str(folder.path),
        "registry": prompt_uri
        + (", with the alias champion" if verdict.champion else "; the alias champion has not moved"),
        "UI": uri if uri.startswith("http") else ui,
        "export": f"{python} -m pipelines.export run={summary['run_id']} to=experience.json {store}",
    }
    show_facts("Next", steps)


main = command("optimize", optimize)
if __name__ == "__main__":
    main()
