"""The search beside the paper's loop, GEPA and LoRA, on one split, with one teacher and at one budget.

pip install -e '.[benchmarks]'
python -m benchmarks.optimizers DATA/everyday/shorthand.jsonl --teacher http://127.0.0.1:8000/v1

python -m benchmarks.optimizers DATA/grocery/rows.jsonl --own-splits --budget 2600 --arms GEPA LoRA

The test rows are the file's own, or those of the first fold of benchmarks.gains.
The other three get the search's best frame for free.
Replies are cached and the adapter is kept, so the same command resumes.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gains import in_fold
from evaluate.data.dataset import DataSpec, load
from evaluate.data.sample import SPLITS, Sample, by_group
from evaluate.files import digest, write_atomically
from evaluate.messages import Question
from evaluate.models import HostedModel, LocalModel, Model
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.meter import MeteredModel
from evaluate.results import Outcomes, compare, kinds, summarise
from evaluate.tasks.vqa import Vqa
from optimize.baselines.lora import Lora, TrainingState
from optimize.baselines.training import train
from optimize.learning.paper import Paper
from optimize.learning.protocol import Hyperparameters, Problem
from optimize.learning.search import Search
from optimize.scoring import Evaluator
from optimize.selection.wording import in_points
from optimize.strategies.direct import Direct, Plain, Prompt
from pipelines.report import figures
from pipelines.report.terminal import say, show_table

TASK = Vqa()
PARAMS = Hyperparameters(prompt=Prompt(template=TASK.frames[0], max_tokens=TASK.max_tokens), frames=TASK.frames[1:])
ARMS = ("paper", "GEPA", "LoRA")


@dataclass(frozen=True)
class Learned:
    strategy: Plain
    student: Model
    cost: str = ""


def in_threads(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda job: job(), jobs))


@dataclass(frozen=True)
class Comparison:
    local: LocalModel
    student: Model
    store: ReplyStore
    splits: dict[str, list[Sample]]
    budget: int

    def learn(self, method: Callable[[Problem], Plain], teacher: Model, params: Hyperparameters) -> Learned:
        student = MeteredModel(self.student, self.budget)
        teacher = MeteredModel(teacher)
        evaluator = Evaluator(TASK, student, executor=in_threads)
        rows = (self.splits["train"], self.splits["validation"])
        strategy = method(Problem(params, evaluator, teacher, *rows, lambda: int(student.calls_left())))
        return Learned(strategy, self.student, f"{student.tally().calls} and {teacher.tally().calls} teacher calls")

    def paper(self, frame: Prompt, teacher: Model) -> Learned:
        """The round that is best on validation, even where `optimize` would freeze the frame in its place."""

        def method(problem: Problem) -> Plain:
            findings = Paper().learn(problem)
            best = findings.leaderboard.best([one for one in findings.leaderboard.candidates if one.round])
            for one in findings.reflections:
                say(f"seed {one.chain} round {one.round}, {one.status} {one.rejected or ''}: {one.after}")
            say(f"The best is {best.name}. optimize would freeze: {findings.selected.name}. {findings.details}")
            return best.strategy

        return self.learn(method, teacher, Hyperparameters(prompt=frame, seeds=1))

    def gepa(self, frame: Prompt, teacher: Model, reflections: int) -> Learned:
        from benchmarks.gepa_adapter import optimise

        return self.learn(lambda problem: optimise(problem, frame, reflections), teacher, PARAMS)

    def lora(self, frame: Prompt) -> Learned:
        """One pass over the training rows, with the settings of `finetune`."""
        rows = random.Random(0).sample(self.splits["train"], len(self.splits["train"]))
        lora = Lora()
        demonstrations = [(frame.request(Question(row.instruction, row.images)), TASK.reference(row)) for row in rows]
        assert self.local.cache_dir
        folder = (
            self.local.cache_dir / "adapters" / digest([self.local.name, [one.key for one, _ in demonstrations]])[:12]
        )
        if not folder.exists():
            steps = [
                demonstrations[first : first + lora.per_step] for first in range(0, len(demonstrations), lora.per_step)
            ]
            done = train(self.local, lora, 0, len(steps), TrainingState(), steps)
            say(f"LoRA took {done.seconds:.0f} s, and its losses were {[round(loss, 2) for loss in done.losses]}")
            for name, content in done.files.items():
                write_atomically(folder / name, content)
        adapted = CachedModel(self.local.model_copy(update={"adapter": folder}), self.store)
        return Learned(Direct(prompt=frame), adapted, f"{len(rows)} training samples")


def first_photos(rows: list[Sample], count: int) -> list[Sample]:
    return [row for group in list(by_group(rows).values())[:count] for row in group]


def show(learned: dict[str, Learned], outcomes: dict[str, Outcomes], test: list[Sample]) -> None:
    for kind, rows in kinds(test).items():
        table = []
        for name, ours in outcomes.items():
            scores = summarise(ours, rows, TASK)[kind]
            leads = [compare(ours, outcomes[other], rows, TASK.metric) for other in ("best frame", "search")]
            figures = f"{100 * scores['score']:.1f}", *(in_points(lead) if lead else "" for lead in leads)
            table.append([name, *figures, f"{scores['calls_per_row']:.2f}", learned[name].cost])
        header = ["", "score", "over the best frame", "over the search", "calls a row", "to learn"]
        show_table(f"{len(rows)} {kind} rows", header, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--student", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--teacher", metavar="URL", help="a chat endpoint; by default the student teaches")
    parser.add_argument("--teacher-name", default="teacher")
    parser.add_argument("--gepa-reflections", type=int, default=20, help="the most, should its budget last")
    parser.add_argument("--cache-dir", type=Path, default=Path("artifacts/runs/cache"))
    parser.add_argument("--budget", type=int, default=1000, help="student calls for learning")
    parser.add_argument("--photos", type=int, default=120, help="to learn from")
    parser.add_argument("--own-splits", action="store_true", help="all the file's rows, in its own splits")
    parser.add_argument("--arms", nargs="*", default=ARMS, choices=ARMS)
    given = parser.parse_args()

    rows = load(TASK, DataSpec(path=given.rows), 0, given.cache_dir).samples
    splits = {name: [row for row in rows if row.split == name] for name in SPLITS}
    if not given.own_splits:
        splits = in_fold(rows, 0)
        splits["train"] = first_photos(splits["train"], 2 * given.photos // 3)
        splits["validation"] = first_photos(splits["validation"], given.photos // 3)
    local = LocalModel(name=given.student, cache_dir=given.cache_dir)
    store = ReplyStore(given.cache_dir)
    student = teacher = CachedModel(local, store)
    if given.teacher:
        teacher = CachedModel(HostedModel(name=given.teacher_name, base_url=given.teacher, timeout=1800), store)
    comparison = Comparison(local, student, store, splits, given.budget)
    frames = []

    def search(problem: Problem) -> Plain:
        findings = Search().learn(problem)
        say(f"The search selects {findings.selected.name}, in {findings.leaderboard.framed.name}.")
        show_table("The lessons", *figures.lesson_table(findings.details, frozen=True))
        frames.append(findings.leaderboard.framed.strategy.prompt)
        return findings.selected.strategy

    searched = comparison.learn(search, teacher, PARAMS)
    plain = {"direct": PARAMS.prompt, "best frame": frames[0]}
    learned = {name: Learned(Direct(prompt=prompt), student) for name, prompt in plain.items()} | {"search": searched}
    if "paper" in given.arms:
        learned["paper"] = comparison.paper(frames[0], teacher)
    if "GEPA" in given.arms:
        learned["GEPA"] = comparison.gepa(frames[0], teacher, given.gepa_reflections)
    if "LoRA" in given.arms:
        learned["LoRA"] = comparison.lora(frames[0])
    test = splits["test"]
    outcomes = {name: Evaluator(TASK, one.student).score([one.strategy], test)[0] for name, one in learned.items()}
    show(learned, outcomes, test)


if __name__ == "__main__":
    main()
