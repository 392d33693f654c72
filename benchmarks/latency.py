"""The time that one request takes on its own under each strategy, as in the Visual-O1 paper's Table K.

python -m benchmarks.latency --experience experience.json

The strategies take turns on each row, with nothing kept from the request before. All would encode the image alike,
so that is timed once and added to each.
"""

import argparse
import time
from pathlib import Path

import torch

from evaluate.data.dataset import DataSpec, load
from evaluate.models.engine.shared import SharedPrefixes
from evaluate.tasks.vqa import Vqa
from optimize.experience import Experience
from optimize.scoring import Evaluator
from optimize.strategies.direct import Direct, Prompt
from optimize.strategies.empirical import Empirical
from optimize.strategies.instantial import Instantial
from pipelines.report.terminal import show_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/vqav2/vague.jsonl"))
    parser.add_argument("--experience", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=12)
    parser.add_argument("--cache-dir", type=Path, default=Path("artifacts/runs/cache"), help="for scaled photos")
    options = parser.parse_args()

    task = Vqa()
    experience = Experience.load(options.experience)
    rows = [
        row
        for row in load(task, DataSpec(path=options.data, split="test"), 0, options.cache_dir).samples
        if row.ambiguous
    ]
    rows = rows[:: max(1, len(rows) // options.rows)][: options.rows]
    prompt = Prompt(template=task.frames[0])
    model = experience.own_model()
    strategies = {kind.__name__.lower(): kind(prompt=prompt) for kind in (Direct, Empirical, Instantial)}
    strategies["experience"] = experience.strategy
    path = model.engine().path
    seconds = dict.fromkeys(strategies, 0.0)
    encoding = {}
    assert isinstance(path, SharedPrefixes)
    for row in rows:
        began = time.perf_counter()
        with torch.inference_mode():
            path.images(row.images[0])
        encoding.setdefault(row.images, time.perf_counter() - began)
        for name, strategy in strategies.items():
            path.decoder.forget()
            began = time.perf_counter()
            Evaluator(task, model).score([strategy], [row])
            seconds[name] += time.perf_counter() - began + encoding[row.images]
    table = [[name, f"{total / len(rows):.2f}", f"{total / seconds['direct']:.2f}"] for name, total in seconds.items()]
    show_table(f"{len(rows)} ambiguous rows, one at a time", ["", "seconds", "against direct"], table)


if __name__ == "__main__":
    main()
