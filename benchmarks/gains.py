"""The search's gain over its own best frame, on outer folds by photo, pooled.

    python -m benchmarks.gains DATA/everyday/shorthand.jsonl --every-frame
    python -m benchmarks.gains DATA/everyday/shorthand.jsonl --every-frame --log DATA/everyday/shorthand_log.jsonl
    python -m benchmarks.gains DATA/everyday/vague.jsonl --latency
    python -m benchmarks.gains DATA/everyday/followups.jsonl --disambiguator HuggingFaceTB/SmolLM2-1.7B-Instruct
    python -m benchmarks.gains DATA/everyday/unanswerable.jsonl --unanswerable --calls-per-request 1

Each fold learns on the other photos, with the student as its teacher, and is tested once. The folds share their cache.
"""

import argparse
import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from evaluate.data.dataset import DataSpec, load
from evaluate.data.sample import Sample, by_group
from evaluate.declining import UNANSWERABLE, Abstention
from evaluate.files import digest
from evaluate.models import LocalModel
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.engine.shared import SharedPrefixes
from evaluate.models.meter import MeteredModel
from evaluate.results import Outcomes, compare, kinds, score_predictions, scored, summarise
from evaluate.statistics import estimate
from evaluate.tasks.protocol import Task
from evaluate.tasks.rescoring import ANSWERED, WRONG, with_abstention
from evaluate.tasks.vqa import Vqa
from optimize.learning.freezing import learning_summary
from optimize.learning.logs import labelled_by_agreement, with_corrected_requests
from optimize.learning.protocol import Hyperparameters, Problem, SearchLimits
from optimize.learning.search import Search
from optimize.scoring import Evaluator
from optimize.selection.wording import in_points
from optimize.strategies.direct import Direct, Plain, Prompt
from pipelines.report import figures
from pipelines.report.terminal import show_table

FOLDS = 3
_TIMED = 8


def in_fold(samples: Sequence[Sample], fold: int, photos: int | None = None) -> dict[str, list[Sample]]:
    """Of the photos that are not tested on, a third are for validation."""
    # In the search's own order, so that the folds' races share their first laps.
    groups = sorted(by_group(samples).values(), key=lambda group: digest(["board", 0, group[0].group]))[:photos]
    splits: dict[str, list[Sample]] = {"train": [], "validation": [], "test": []}
    for number, rows in enumerate(groups):
        split = "validation" if number // FOLDS % 3 == 0 else "train"
        if number % FOLDS == fold:
            split = "test"
        splits[split] += [replace(row, split=split) for row in rows]
    return splits


def thresholded(task: Task, outcomes: Outcomes, rows: Sequence[Sample], threshold: float) -> Outcomes:
    """Declining wherever the answer's own probability is under the threshold."""
    predictions = []
    for row in rows:
        probability = math.exp(outcomes[row.id].steps[-1].logprob or 0)
        predictions.append(UNANSWERABLE if probability < threshold else outcomes[row.id].prediction)
    return score_predictions(task, rows, predictions, {})


def best_threshold(task: Task, outcomes: Outcomes, rows: Sequence[Sample]) -> float:
    def score(threshold: float) -> float:
        return sum(one.score(task.metric) or 0 for one in thresholded(task, outcomes, rows, threshold).values())

    return max((step / 50 for step in range(50)), key=score)


def run_fold(
    evaluator: Evaluator, params: Hyperparameters, splits: dict[str, list[Sample]], budget: int | None
) -> tuple[dict[str, Plain], dict[str, Outcomes]]:
    """The frame and the winner, and their outcomes on the test rows."""
    task = evaluator.task
    student = evaluator.student
    test = splits["test"]
    metered = MeteredModel(student)
    evaluator = replace(evaluator, student=metered)
    rows = (splits["train"], splits["validation"])
    budget = budget or Search().needs(params, *rows).student
    teacher = MeteredModel(student)
    findings = Search().learn(Problem(params, evaluator, teacher, *rows, lambda: budget - metered.tally().calls))
    leaderboard = findings.leaderboard
    framed = findings.leaderboard.framed
    summary = learning_summary(findings)
    show_table("The candidates", *figures.candidate_table(summary | {"results": {"": {"ambiguous": {"n": 0}}}}))
    show_table("The lessons", *figures.lesson_table(summary, frozen=True))
    if params.second_model:
        show_table("What the disambiguator buys", *figures.second_model_table(summary))
    calls = f"{metered.tally().calls} student and {teacher.tally().calls} teacher calls"
    print(f"{findings.selected.name}, in {framed.name}, after {calls}", flush=True)
    strategies = {"frame": framed.strategy, "selected": findings.selected.strategy}
    outcomes = dict(zip(strategies, evaluator.score(list(strategies.values()), test), strict=True))
    if params.abstention and params.abstention.max_error is None:
        learned = leaderboard.outcomes[framed]
        threshold = best_threshold(task, learned, scored(leaderboard.rows, learned))
        outcomes["plain threshold"] = thresholded(task, outcomes["frame"], test, threshold)
    return strategies, outcomes


def from_log(evaluator: Evaluator, params: Hyperparameters, log: list[Sample], splits: dict[str, list[Sample]]) -> None:
    """Puts the log's rows about the same photos in the place of those to learn from, as `optimize` would read them."""
    rows, by_agreement = with_corrected_requests(evaluator.task, log)
    for name in ("train", "validation"):
        photos = {row.group for row in splits[name]}
        found = [replace(row, split=name) for row in rows if row.id in by_agreement and row.group in photos]
        splits[name] = labelled_by_agreement(evaluator, params, found)


def count_false_lessons(
    evaluator: Evaluator, params: Hyperparameters, splits: dict[str, list[Sample]], seeds: int
) -> None:
    """The vague rows trade their references, so that there is nothing to learn."""
    for seed in range(seeds):
        rows = [row for row in (*splits["train"], *splits["validation"]) if row.ambiguous]
        others = random.Random(seed).sample(rows, len(rows))
        rows = [replace(row, target=other.target) for row, other in zip(rows, others, strict=True)]
        train, validation = ([row for row in rows if row.split == name] for name in ("train", "validation"))
        lessons_alone = params.changed(seed=seed, frames=(), search=SearchLimits(max_calls_per_request=1))
        problem = Problem(lessons_alone, evaluator, evaluator.student, train, validation, lambda: 10**6)
        lessons = Search().learn(problem).details["lessons"]
        print(f"seed {seed}: {len(lessons)} tried, frozen: {[one['text'] for one in lessons if one['frozen']]}")


def show_latency(uncached: Evaluator, tested: list[tuple[Sample, dict[str, Plain]]], selected: Outcomes) -> None:
    """On general rows, one at a time, with the image encoded and nothing else kept.

    Most take one call, and a few of those stand for all. Of the others, each one is timed.
    """
    assert isinstance(uncached.student, LocalModel)
    path = uncached.student.engine().path
    seconds = {"frame": 0.0, "selected": 0.0}
    assert isinstance(path, SharedPrefixes)
    plain = [one for one in tested if len(selected[one[0].id].steps) == 1]
    timed = [(one, len(plain) / len(plain[:_TIMED])) for one in plain[:_TIMED]]
    timed += [(one, 1.0) for one in tested if len(selected[one[0].id].steps) > 1]
    for (row, strategies), weight in timed:
        for name, strategy in strategies.items():
            path.decoder.forget()
            began = time.perf_counter()
            uncached.score([strategy], [row])
            seconds[name] += weight * (time.perf_counter() - began)
    print(f"A general row takes {seconds['selected'] / seconds['frame']:.2f} times as long as in the frame.")


def show(task: Task, pooled: dict[str, Outcomes], rows: Sequence[Sample]) -> None:
    for name, outcomes in pooled.items():
        for kind, scores in summarise(outcomes, rows, task).items():
            print(
                f"{name}, {scores['n']} {kind} rows: {100 * scores['score']:.1f}, {scores['calls_per_row']:.2f} calls"
            )
            lead = compare(pooled["selected"], outcomes, kinds(rows)[kind], task.metric)
            if lead and name != "selected":
                print(f"  selected over it: {in_points(lead)}")
        given = [row for row in rows if outcomes[row.id].measures.get(ANSWERED, [0])[0]]
        if given:
            error = estimate([outcomes[row.id].measures[WRONG] for row in given], [row.group for row in given])
            interval = " to ".join(f"{end:.1%}" for end in error.interval or ())
            print(f"{name} answers {len(given) / len(rows):.1%}, of which {error.value:.1%} wrongly ({interval})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--student", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--cache-dir", type=Path, default=Path("artifacts/runs/cache"))
    parser.add_argument("--photos", type=int, help="take only so many, in the order of a hash")
    parser.add_argument("--folds", type=int, nargs="+", default=range(FOLDS), choices=range(FOLDS))
    parser.add_argument(
        "--budget", type=int, help="student calls for learning, in each fold; by default the search's own"
    )
    parser.add_argument("--log", type=Path, help="learn from this log of the same photos, without references")
    parser.add_argument("--every-frame", action="store_true", help="also test the frames that the search did not pick")
    parser.add_argument("--shuffled", type=int, metavar="SEEDS", help="only count the lessons from shuffled references")
    parser.add_argument("--calls-per-request", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--unanswerable", action="store_true")
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--disambiguator", help="a local second model")
    parser.add_argument("--latency", action="store_true", help="also time the general rows")
    parser.add_argument("--memory-gb", type=float, help="room for keys and values; more keeps every photo's")
    given = parser.parse_args()

    terms = Abstention(max_error=given.max_error) if given.unanswerable or given.max_error else None
    task = with_abstention(Vqa(unanswerable=given.unanswerable), terms)
    params = Hyperparameters(
        prompt=Prompt(template=task.frames[0]),
        frames=task.frames[1:],
        seeds=given.seeds,
        search=SearchLimits(max_calls_per_request=given.calls_per_request),
        abstention=terms,
        second_model=bool(given.disambiguator),
    )
    store = ReplyStore(given.cache_dir)
    local = LocalModel(name=given.student, cache_dir=given.cache_dir, memory_gb=given.memory_gb)
    evaluator = Evaluator(task, CachedModel(local, store))
    uncached = Evaluator(task, local)
    if given.disambiguator:
        second = LocalModel(name=given.disambiguator, cache_dir=given.cache_dir)
        evaluator = evaluator.with_second_model(CachedModel(second, store))
        uncached = uncached.with_second_model(second)
    rows = load(task, DataSpec(path=given.rows), 0, given.cache_dir).samples
    pooled: dict[str, Outcomes] = {}
    general = []
    for fold in given.folds:
        splits = in_fold(rows, fold, given.photos)
        if given.shuffled:
            count_false_lessons(evaluator, params, splits, given.shuffled)
            return
        if given.log:
            from_log(evaluator, params, load(task, DataSpec(path=given.log), 0, given.cache_dir).samples, splits)
        strategies, found = run_fold(evaluator, params, splits, given.budget)
        for frame in task.frames if given.every_frame else ():
            (found[repr(frame)],) = evaluator.score([Direct(prompt=Prompt(template=frame))], splits["test"])
        show(task, found, splits["test"])
        general += [(row, strategies) for row in splits["test"] if not row.ambiguous]
        for name, outcomes in found.items():
            pooled.setdefault(name, {}).update(outcomes)
    print("\nPooled")
    show(task, pooled, scored(rows, *pooled.values()))
    if given.latency:
        show_latency(uncached, general, pooled["selected"])


if __name__ == "__main__":
    main()
