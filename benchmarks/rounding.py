"""What the default precision costs in accuracy, against float32.

python -m benchmarks.rounding DATA/everyday/questions.jsonl

The engine in float32 stands in for transformers' loop, whose answers it is first checked against.
Replies are cached, so the same command resumes.
"""

import argparse
from pathlib import Path

from benchmarks.engine import PROMPT
from benchmarks.plain import generate
from evaluate.data.dataset import DataSpec, load
from evaluate.messages import Question
from evaluate.models import LocalModel
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.engine.loading import load_weights
from evaluate.results import compare, summarise
from evaluate.tasks.vqa import Vqa
from optimize.scoring import Evaluator
from optimize.selection.wording import in_points
from optimize.strategies.direct import Direct
from pipelines.report.terminal import say, show_table

_LOOPED = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--cache-dir", type=Path, default=Path("artifacts/runs/cache"))
    given = parser.parse_args()

    task = Vqa()
    store = ReplyStore(given.cache_dir)
    rows = load(task, DataSpec(path=given.rows, limit=given.questions), 0, given.cache_dir).samples
    outcomes = {}
    for precision in ("auto", "float32"):
        model = LocalModel.model_validate({"name": given.model, "precision": precision, "cache_dir": given.cache_dir})
        (found,) = Evaluator(task, CachedModel(model, store)).score([Direct(prompt=PROMPT)], rows)
        outcomes[model.info().identity["precision"]] = found

    exact = outcomes["float32"]
    first = rows[:_LOOPED]
    requests = [PROMPT.request(Question(row.instruction, row.images)) for row in first]
    looped = generate(*load_weights(model, model.info(), "float32"), requests, batch_size=1)
    same = sum(text == exact[row.id].steps[0].text for text, row in zip(looped, first, strict=True))
    say(f"The engine in float32 gives {same} of the loop's {len(first)} answers.")

    table = []
    for precision, found in outcomes.items():
        score = summarise(found, rows, task)["general"]["score"]
        lead = compare(found, exact, rows, task.metric)
        identical = sum(found[row.id].prediction == exact[row.id].prediction for row in rows)
        table.append(
            [precision, f"{100 * score:.1f}", in_points(lead) if lead and found is not exact else "", str(identical)]
        )
    show_table(f"On {len(rows)} questions", ["", "accuracy", "against float32", "identical answers"], table)


if __name__ == "__main__":
    main()
