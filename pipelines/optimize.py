"""The `optimize` command."""

import logging
import os
import shlex
import sys
import time
from dataclasses import asdict
from typing import Any

from pydantic import Field

from evaluate.data.dataset import fingerprint, load, require_targets
from evaluate.errors import UserError
from evaluate.files import digest, json_lines, write_atomically
from evaluate.results import prediction_rows, score_baselines, scoreboard, summarise
from evaluate.tasks.protocol import Task
from optimize.experience import Experience, Source
from optimize.learning.board import Candidate
from optimize.learning.study import Findings, Recipe, SearchLimits, Study, Teaching
from optimize.learning.trial import Plan, make_plan, score_test
from optimize.learning.verdict import Verdict, judge_test, slice_rows
from optimize.strategies.direct import Direct
from optimize.strategies.protocol import require_abilities
from pipelines.runtime import tables
from pipelines.runtime.command import command
from pipelines.runtime.config import Config, build, flattened
from pipelines.runtime.folder import RunFolder
from pipelines.runtime.registry import log_candidates, register
from pipelines.runtime.session import cost, make_models, model_lines, serving
from pipelines.runtime.settings import RunSettings, Section
from pipelines.runtime.terminal import say, show_facts
from pipelines.runtime.tracking import Tracker, absolute, explaining

log = logging.getLogger("pipelines")


class Budget(Section):
    student_calls: int | None = Field(ge=1)


class Gate(Section):
    tolerance: float = Field(ge=0, le=1)
    slices: list[str]


class Settings(RunSettings):
    teacher: dict[str, Any]
    method: dict[str, Any]
    rounds: int = Field(ge=1)
    seeds: int = Field(ge=1)
    reflection: Teaching
    search: SearchLimits
    budget: Budget
    gate: Gate

    def recipe(self, task: Task) -> Recipe:
        prompt = self.prompt.read(task)
        frames = tuple(frame for frame in task.frames if self.prompt.frames and frame != prompt.template)
        shared = self.model_dump(include={"rounds", "seeds", "seed", "search"})
        return Recipe(prompt=prompt, frames=frames, teaching=self.reflection, **shared)


def optimize(config: Config) -> None:
    """Learn an experience, select it on held-out rows, test it once, and freeze it.

    visual-o1 optimize data.path=rows.csv
    visual-o1 optimize method=paper rounds=5 teacher=openai teacher.name=gpt-4o
    """
    began = time.monotonic()
    settings = config.checked(Settings)
    task, method = settings.make_task(), build("method", settings.method)
    recipe = settings.recipe(task)
    models = make_models(settings, task, student=settings.student, teacher=settings.teacher)
    data = load(task, settings.data, settings.seed, settings.cache_dir)
    require_targets(data, task)
    slices = slice_rows(data.samples, settings.gate.slices)
    plan = make_plan(method, recipe, data.samples, settings.budget.student_calls)
    train, validation, test = plan.splits.values()
    data_hash = fingerprint(data.samples, task)
    contents = {"data_hash": data_hash, "prompt_hash": digest([recipe.prompt.model_dump(), repr(task)])}
    folder = RunFolder("optimize", config, settings.output_dir, contents)
    _show_plan(plan, model_lines(models) | {"output": str(folder.path)})
    for warning in task.warnings(data.samples):
        log.warning("%s", warning)

    tags = {"command": "optimize", "task": task.name, "data_hash": data_hash}
    with Tracker(settings.mlflow, folder, tags, dict(flattened(config.values)) | contents) as tracker:
        with serving(settings, task, models, plan.student_calls) as (bench, served):
            tracker.wait()
            student, teacher = bench.student.info(), served.models["teacher"]
            require_abilities(f"task={task.name}", Direct(prompt=recipe.prompt), student)
            if recipe.teaching.form == "guided" and not teacher.info().abilities.start:
                raise UserError("reflection.form=guided needs a teacher whose reply can be started. Use form=free.")
            served.cap_student(plan.learning_calls)
            findings = method.learn(
                Study(recipe, bench, teacher, train, validation, lambda: plan.learning_calls - served.student_calls())
            )
            served.cap_student(plan.student_calls)
            outcomes = score_test(bench, findings, test)
            baselines = score_baselines(task, test, bench.judge)
            tallies = served.tallies()

        verdict = judge_test(outcomes | baselines, test, slices, task.metric, settings.gate.tolerance)
        tested = summarise(outcomes["selected"], test, task.metric)
        seen = tuple(sorted({image.digest for row in train + validation for image in row.images}))

        def freeze(candidate: Candidate) -> Experience:
            scores: dict[str, Any] = {"metric": task.metric, "validation": findings.board.standing(candidate).scores()}
            if candidate is findings.selected:
                scores |= {
                    "test": {kind: one["score"] for kind, one in tested.items()},
                    "gain": verdict.gain,
                }
            source = Source(
                run_id=tracker.run_id, candidate=candidate.name, data_hash=data_hash, scores=scores, learned_from=seen
            )
            needs = tuple(sorted(candidate.strategy.needs))
            return Experience(
                task=task.name, strategy=candidate.strategy, needs=needs, student=student.identity, source=source
            )

        experience = freeze(findings.selected)
        summary = {
            **scoreboard(task, test, outcomes, baselines),
            "verdict": verdict.as_json(),
            **_learning(findings),
            "cost": cost(tallies, time.monotonic() - began),
            "run_id": tracker.run_id,
        }
        experience.save(folder.path / "experience.json")
        write_atomically(folder.path / "reflections.jsonl", json_lines(map(asdict, findings.reflections)))
        folder.write_results(
            summary, [r for n, o in outcomes.items() for r in prediction_rows(n, o, test, task.metric)]
        )
        with explaining(settings.mlflow.uri):
            log_candidates(tracker, findings, freeze)
            prompt_uri = register(tracker, experience, summary["verdict"]["text"], verdict.champion)
        tracker.log_results(folder, summary)
    _show_end(summary, verdict, experience, prompt_uri, folder, settings)


def _learning(findings: Findings) -> dict[str, Any]:
    standings = {candidate: findings.board.standing(candidate) for candidate in findings.board.candidates}
    return {
        "selected": findings.selected.name,
        "candidates": [{"name": c.name, "kind": c.kind, **s.scores(), "note": s.note} for c, s in standings.items()],
        "reflections": {
            "rounds": len(findings.reflections),
            "accepted": sum(one.status == "accepted" for one in findings.reflections),
            "summarised": sum(bool(one.before_summary) for one in findings.reflections),
        },
        **findings.details,
    }


def _show_plan(plan: Plan, more: dict[str, str]) -> None:
    facts = {
        name: f"{len(rows)} rows, {sum(r.ambiguous for r in rows)} ambiguous, in {len({r.group for r in rows})} groups"
        for name, rows in plan.splits.items()
    }
    calls = f"at most {plan.student_calls:,} student calls ({plan.test_calls:,} kept for test)"
    calls += f" and {plan.teacher_calls:,} teacher calls"
    show_facts("Plan", facts | {"calls": calls} | more)


def _show_end(
    summary: dict[str, Any],
    verdict: Verdict,
    experience: Experience,
    prompt_uri: str,
    folder: RunFolder,
    settings: Settings,
) -> None:
    tables.show_candidates(summary)
    tables.show_seeds(summary.get("seeds", {}))
    tables.show_results("Test", summary)
    say("\nVerdict", "bold")
    say("\n".join(verdict.sentences()))
    say(f"\nFrozen prompt: {summary['selected']}", "bold")
    say(experience.text())
    tables.show_cost(summary["cost"])
    python, uri = shlex.quote(sys.executable.removeprefix(os.getcwd() + os.sep)), absolute(settings.mlflow.uri)
    ui = f"MLFLOW_DISABLE_TELEMETRY=true {python} -m mlflow ui --workers 1 --backend-store-uri {shlex.quote(uri)}"
    store = shlex.quote(f"mlflow.uri={uri}")
    steps = {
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
