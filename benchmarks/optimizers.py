"""Compares the optimisers in three outer folds by image, so that every row is tested once.

pip install -e '.[benchmarks]'
python -m benchmarks.optimizers --data ../shared/data/vqav2/vague.jsonl

All get the same student, teacher and splits. GEPA may make as many student calls as `search` made in that fold,
or --gepa-calls. Its reflections are not limited, and take most of the time: hours on two cores at the full budget.
Replies are cached, so the same command resumes. The folds run side by side, and share their batches.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from evaluate.data.dataset import DataSpec, load
from evaluate.data.sample import Sample
from evaluate.data.splits import shuffled_groups
from evaluate.models import LocalModel, Model
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.engine.shared import SharedPrefixes
from evaluate.models.meter import MeteredModel
from evaluate.results import Outcomes, compare, kinds, summarise
from evaluate.tasks.vqa import Vqa
from optimize.learning.paper import Paper
from optimize.learning.protocol import Findings, Hyperparameters, Problem
from optimize.learning.search import Search
from optimize.scoring import Evaluator
from optimize.selection.verdict import in_points
from optimize.strategies.direct import Direct, Plain, Prompt
from pipelines.report.terminal import say, show_table

TASK = Vqa()
PARAMS = Hyperparameters(prompt=Prompt(template=TASK.frames[0], max_tokens=TASK.max_tokens), frames=TASK.frames[1:])
FOLDS = 3
ARMS = (
    "search, no clear labels",
    "search, GEPA's budget",
    "search, a quarter of that",
    "paper",
    "GEPA",
    "GEPA, from direct",
)


@dataclass(frozen=True)
class Fold:
    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]


@dataclass(frozen=True)
class Learned:
    strategy: Plain
    student_calls: int = 0
    teacher_calls: int = 0
    seconds: float = 0.0


def folds(rows: list[Sample], seed: int) -> list[Fold]:
    groups, made = shuffled_groups(rows, f"folds {seed}"), []
    for number in range(FOLDS):
        rest = [group for index, group in enumerate(groups) if index % FOLDS != number]
        train = [replace(row, split="train") for index, group in enumerate(rest) if index % 3 != 1 for row in group]
        validation = [replace(row, split="validation") for group in rest[1::3] for row in group]
        made.append(Fold(train, validation, [row for group in groups[number::FOLDS] for row in group]))
    return made


def learn(
    model: Model, fold: Fold, budget: int, method: Callable[[Problem], Plain], params: Hyperparameters
) -> Learned:
    student, teacher = MeteredModel(model, budget), MeteredModel(model)
    problem = Problem(
        params, Evaluator(TASK, student), teacher, fold.train, fold.validation, lambda: budget - student.tally().calls
    )
    strategy, used, taught = method(problem), student.tally(), teacher.tally()
    return Learned(strategy, used.calls, taught.calls, used.seconds + taught.seconds)


def unlabelled(fold: Fold) -> Fold:
    return Fold(*([replace(row, clear="") for row in rows] for rows in (fold.train, fold.validation)), fold.test)


def latency(name: str, rows: list[tuple[Sample, Plain]]) -> None:
    """One request at a time, alternating with direct, with nothing kept from the one before.

    Both would encode the image alike, so that is timed once.
    """
    model, encoding, seconds = LocalModel(name=name), {}, [0.0, 0.0]
    path = model.engine().path
    assert isinstance(path, SharedPrefixes)
    for row, strategy in rows:
        began = time.perf_counter()
        with torch.inference_mode():
            path.images(row.images[0])
        encoding.setdefault(row.images, time.perf_counter() - began)
        for side, one in enumerate((Direct(prompt=PARAMS.prompt), strategy)):
            path.decoder.forget()
            began = time.perf_counter()
            Evaluator(TASK, model).score([one], [row])
            seconds[side] += time.perf_counter() - began
    images = sum(encoding[row.images] for row, _ in rows)
    say(
        f"On {len(rows)} general rows, search's experience takes {(images + seconds[1]) / (images + seconds[0]):.2f} "
        f"times as long as direct, or {seconds[1] / seconds[0]:.2f} times where the image is already encoded."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/vqav2/vague.jsonl"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--cache", type=Path, default=Path("artifacts/runs/cache"))
    parser.add_argument("--limit", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--paper-seeds", type=int, default=3)
    parser.add_argument("--gepa-calls", type=int, help="a smaller budget for GEPA, at which search also runs")
    parser.add_argument("--skip", action="append", default=[], choices=[*ARMS, "latency"])
    options = parser.parse_args()

    rows = load(TASK, DataSpec(path=options.data, limit=options.limit), options.seed, options.cache).samples
    model = CachedModel(LocalModel(name=options.model, cache_dir=options.cache), ReplyStore(options.cache))
    parts, params = folds(rows, options.seed), PARAMS.model_copy(update={"seed": options.seed})
    outcomes: dict[str, Outcomes] = {}
    costs: dict[str, list[str]] = {}

    def arm(name: str, each: Callable[[int], Learned], clear: bool = False) -> list[Learned]:
        began = time.perf_counter()
        with ThreadPoolExecutor(FOLDS) as pool:
            learned = list(pool.map(each, range(FOLDS)))
        wall, outcomes[name] = time.perf_counter() - began, {}
        for one, fold in zip(learned, parts, strict=True):
            test = [replace(row, instruction=row.clear or row.instruction) if clear else row for row in fold.test]
            outcomes[name] |= Evaluator(TASK, model).score([one.strategy], test)[0]
        means = [
            statistics.fmean(getattr(one, key) for one in learned)
            for key in ("student_calls", "teacher_calls", "seconds")
        ]
        costs[name] = [f"{value:.0f}" for value in (*means, wall / FOLDS)]
        scores = {kind: round(100 * one["score"], 1) for kind, one in summarise(outcomes[name], rows, TASK).items()}
        say(f"{name}: {scores}, {costs[name]}")
        return learned

    found: dict[int, Findings] = {}

    def search(number: int, fold: Fold, budget: int | None = None) -> Learned:
        def method(problem: Problem) -> Plain:
            findings = Search().learn(problem)
            found.setdefault(number, findings)
            say(f"  fold {number}: {findings.selected.name}")
            return findings.selected.strategy

        return learn(model, fold, budget or Search().needs(params, fold.train, fold.validation).student, method, params)

    def paper(number: int) -> Learned:
        fold, own = parts[number], params.model_copy(update={"seeds": options.paper_seeds})
        budget = Paper().needs(own, fold.train, fold.validation).student
        return learn(model, fold, budget, lambda problem: Paper().learn(problem).selected.strategy, own)

    def gepa(number: int, framed: bool) -> Learned:
        from benchmarks.gepa_adapter import optimise

        start = found[number].leaderboard.framed.strategy.prompt if framed else params.prompt
        return learn(model, parts[number], budgets[number], partial(optimise, start=start), params)

    arm("direct", lambda _: Learned(Direct(prompt=params.prompt)))
    searched = arm("search", lambda n: search(n, parts[n]))
    budgets = [options.gepa_calls or one.student_calls for one in searched]
    arm("best frame", lambda n: Learned(found[n].leaderboard.framed.strategy))
    arm("clear wording", lambda n: Learned(found[n].leaderboard.framed.strategy), clear=True)
    others: list[Callable[[int], Learned]] = [
        lambda n: search(n, unlabelled(parts[n])),
        lambda n: search(n, parts[n], budgets[n]) if options.gepa_calls else searched[n],
        lambda n: search(n, parts[n], budgets[n] // 4),
        paper,
        partial(gepa, framed=True),
        partial(gepa, framed=False),
    ]
    for name, each in zip(ARMS, others, strict=True):
        if name not in options.skip:
            arm(name, each)

    for kind, some in kinds(rows).items():
        table = []
        for name, ours in outcomes.items():
            scores, lead = (
                summarise(ours, some, TASK)[kind],
                compare(ours, outcomes["best frame"], some, TASK.metric),
            )
            table.append(
                [
                    name,
                    f"{100 * scores['score']:.1f}",
                    in_points(lead) if lead else "",
                    f"{scores['calls_per_row']:.2f}",
                ]
            )
        show_table(f"{len(some)} {kind} rows, pooled", ["", "score", "against the best frame", "calls a row"], table)
    header = ["", "student calls", "teacher calls", "model seconds, cached replies too", "wall seconds"]
    show_table("Learning, for each fold", header, [[name, *cost] for name, cost in costs.items() if cost[0] != "0"])
    vague = [row for row in rows if row.ambiguous] or rows
    for name in (name for name in outcomes if name.startswith("search") and "GEPA" in outcomes):
        lead = compare(outcomes[name], outcomes["GEPA"], vague, TASK.metric)
        say(f"{name}, against GEPA: {in_points(lead) if lead else ''}")
    if "latency" not in options.skip:
        general = [
            (row, one.strategy)
            for one, fold in zip(searched, parts, strict=True)
            for row in fold.test
            if not row.ambiguous
        ]
        latency(options.model, general)


if __name__ == "__main__":
    main()
