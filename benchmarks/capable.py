"""Measures the product with a capable model as student and teacher, through the real commands.

    pip install -e '.[benchmarks]'
    python -m benchmarks.capable DATA --name MODEL --base-url URL --api-key-env MY_KEY
    python -m benchmarks.capable DATA --relay    # with benchmarks.relay running

It takes about 2,000 replies. `--only` names some of the contests. Replies are cached, so the same command resumes.
"""

import argparse
import json
import random
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.data.dataset import DataSpec, load
from evaluate.files import json_lines, read_json
from evaluate.models import HostedModel
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.meter import MeteredModel
from evaluate.tasks.vqa import Vqa
from optimize.experience import Experience
from optimize.learning.protocol import Hyperparameters, Problem
from optimize.scoring import Evaluator

Row = dict[str, Any]
_RELAY = {"base_url": "http://127.0.0.1:8471/v1", "concurrency": 256, "timeout": 7200}
_GEPA_REFLECTIONS = 20
_LEAST_BUDGET = 560
"""The smallest that `optimize` accepts on grocery. It keeps 480 of them for the test."""


@dataclass(frozen=True)
class Bench:
    data: Path
    folder: Path
    models: dict[str, dict[str, Any]]
    """The settings of the student and of the teacher."""

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    def rows_in(self, name: str) -> list[Row]:
        """In a fixed random order, and with their photos' whole paths."""
        file = self.data / name
        rows = _read_lines(file)
        random.Random(0).shuffle(rows)
        return [row | {"image": str(file.parent / row["image"])} for row in rows]

    def write(self, name: str, splits: dict[str, list[Row]]) -> Path:
        file = self.folder / f"{name}.jsonl"
        file.write_text(json_lines(row | {"split": split} for split, rows in splits.items() for row in rows))
        return file

    def keys_of(self, file: Path) -> list[str]:
        return [f"data.path={file}", f"data.images={self.data}"]

    def run(self, command: str, name: str, *keys: str) -> Path:
        """Returns the run's folder."""
        output = self.folder / name
        settings = [f"cache_dir={self.cache}", f"output_dir={output}", f"mlflow.uri=sqlite:///{self.folder}/mlflow.db"]
        for role in ("student", "teacher") if command == "optimize" else ("student",):
            settings += [f"{role}=openai", *(f"{role}.{key}={value}" for key, value in self.models[role].items())]
        print(f"\n==== {name} ====", flush=True)
        subprocess.run([sys.executable, "-m", f"pipelines.{command}", *settings, *keys], check=True)
        return output

    def gepa(self, rows_file: Path, ours: Path, times: int) -> Path:
        """GEPA from the usual prompt, with so many times our run's student calls. Returns its experience's file."""
        from benchmarks.gepa_adapter import optimise

        rows = load(Vqa(), DataSpec(path=rows_file, images=self.data), 0, self.cache).samples
        train = [row for row in rows if row.split == "train"]
        validation = [row for row in rows if row.split == "validation"]
        store = ReplyStore(self.cache)
        budget = times * _learning_calls(ours)
        student = MeteredModel(CachedModel(HostedModel(**self.models["student"]), store), budget)
        teacher = CachedModel(HostedModel(**self.models["teacher"]), store)
        experience = Experience.load(ours / "experience.json")
        prompt = experience.direct_prompt()
        evaluator = Evaluator(Vqa().fitted(rows), student)
        params = Hyperparameters(prompt=prompt)
        problem = Problem(params, evaluator, teacher, train, validation, lambda: int(student.calls_left()))
        strategy = optimise(problem, prompt, _GEPA_REFLECTIONS)
        print(f"GEPA took {student.tally().calls} student calls, and our search {_learning_calls(ours)}.")
        file = self.folder / f"{ours.name}-gepa-{times}.json"
        experience.changed(strategy=strategy).save(file)
        return file


def _read_lines(file: Path) -> list[Row]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def _learning_calls(run: Path) -> int:
    return int(max(one["calls_spent"] or 0 for one in read_json(run / "summary.json")["candidates"]))


def _of_each_label(rows: Sequence[Row], split: str, count: int) -> list[Row]:
    by_label: dict[str, list[Row]] = {}
    for row in rows:
        if row["split"] == split:
            by_label.setdefault(row["answers"][0], []).append(row)
    return [row for with_label in by_label.values() for row in with_label[:count]]


def _against_gepa(bench: Bench, name: str, splits: dict[str, list[Row]], budgets: Sequence[int]) -> None:
    rows = bench.write(name, splits)
    ours = bench.run("optimize", name, *bench.keys_of(rows))
    files = [ours / "experience.json", *(bench.gepa(rows, ours, times) for times in budgets)]
    test = bench.write(f"{name}-test", {"test": splits["test"]})
    entries = f"experience=[{','.join(map(str, files))}]"
    bench.run("evaluate", f"{name}-against-gepa", *bench.keys_of(test), "strategies=[direct]", entries)


def grocery(bench: Bench) -> None:
    """Four photos of each product to learn from, and three to test on."""
    rows = bench.rows_in("grocery/rows.jsonl")
    counts = {"train": 3, "validation": 1, "test": 3}
    splits = {split: _of_each_label(rows, split, count) for split, count in counts.items()}
    _against_gepa(bench, "grocery", splits, budgets=(1, 2))
    rows_file = bench.write("grocery", splits)
    bench.run("optimize", "grocery-least", *bench.keys_of(rows_file), f"budget.student_calls={_LEAST_BUDGET}")


def receipts(bench: Bench) -> None:
    rows = bench.rows_in("receipts/fields.jsonl")
    splits = {"train": rows[:48], "validation": rows[48:64], "test": rows[64:96]}
    _against_gepa(bench, "receipts", splits, budgets=(1,))


def _vague_splits(bench: Bench) -> dict[str, list[Row]]:
    """One vague request about each photo."""
    by_photo = {row["image"]: row for row in bench.rows_in("everyday/vague.jsonl") if row.get("ambiguous")}
    rows = list(by_photo.values())
    return {"test": rows[:40], "train": rows[40:50], "validation": rows[50:60]}


def reasoning(bench: Bench) -> None:
    test = bench.write("vague-test", {"test": _vague_splits(bench)["test"]})
    bench.run("evaluate", "reasoning", *bench.keys_of(test), "strategies=[direct,cot,instantial]")


def learning(bench: Bench) -> None:
    """On the test rows of `reasoning`. The paper's last experience is scored too, whether or not it is selected."""
    splits = _vague_splits(bench)
    rows = bench.write("vague", splits)
    bench.run("optimize", "search", *bench.keys_of(rows))
    paper = bench.run("optimize", "paper", *bench.keys_of(rows), "method=paper", "seeds=1")
    text = bench.folder / "paper.txt"
    text.write_text(_read_lines(paper / "reflections.jsonl")[-1]["after"])
    test = bench.write("vague-test", {"test": splits["test"]})
    bench.run("evaluate", "paper-last", *bench.keys_of(test), "strategies=[direct,empirical]", f"experience={text}")


def ris(bench: Bench) -> None:
    """One expression for each object, of RefCOCO+ and RefCOCOg. Either alone has too few photos for an interval."""
    rows = [row for name in ("refcoco+", "refcocog") for row in _read_lines(bench.data / f"ris/{name}.jsonl")]
    by_object = {str(row["segmentation"]): row for row in rows}
    test = bench.write("ris", {"test": [row | {"sent_id": at} for at, row in enumerate(by_object.values())]})
    keys = [f"data.path={test}", f"data.images={bench.data / 'ris/images'}", "task=ris", "task.pick=marks"]
    bench.run("evaluate", "marks", *keys, "strategies=[direct,instantial]")


def matching(bench: Bench) -> None:
    rows = f"data.path={bench.data / 'matching/examples.jsonl'}"
    bench.run("evaluate", "matching", "task=matching", rows, "data.limit=12", "strategies=[direct,describe_decide]")


CONTESTS: dict[str, Callable[[Bench], None]] = {
    contest.__name__: contest for contest in (grocery, receipts, reasoning, learning, ris, matching)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--name", help="the model's name at the endpoint")
    model.add_argument("--relay", action="store_true")
    parser.add_argument("--base-url", help="by default OpenAI's own")
    parser.add_argument("--api-key-env", help="the variable that holds the key")
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--output-dir", type=Path, default=Path("artifacts/runs/capable"))
    given = parser.parse_args()

    endpoint = {"name": given.name, "base_url": given.base_url, "api_key_env": given.api_key_env}
    endpoint = {key: value for key, value in endpoint.items() if value}
    models = {role: _RELAY | {"name": role} if given.relay else endpoint for role in ("student", "teacher")}
    given.output_dir.mkdir(parents=True, exist_ok=True)
    for name in given.only:
        CONTESTS[name](Bench(given.data.absolute(), given.output_dir.absolute(), models))


if __name__ == "__main__":
    main()
