"""Times the engine against transformers' own ways, side by side in one run.

python -m benchmarks.engine --data DATA/everyday/questions.jsonl --llama-cpp http://127.0.0.1:8080/v1
python -m benchmarks.engine --data DATA/vqav2 --openvino ENV/bin/python
python -m benchmarks.engine --data DATA/vqav2 --llava    # on a GPU: LLaVA-1.5-7B's shape, random weights

The engine answers the whole workload, from an empty cache. transformers and OpenVINO share no work between requests, so
their rate does not depend on how many they get, and they are timed on the first few (--baseline-requests).
llama.cpp's server is yours to start; docs/benchmarks.md says how. benchmarks.rounding compares the answers.
"""

import argparse
import json
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.operations import matrix_rate, useful_operations
from benchmarks.plain import generate, random_llava
from benchmarks.served import rates_beside
from evaluate.data.dataset import DataSpec, load
from evaluate.data.sample import Sample
from evaluate.models import LocalModel, Reply, Request
from evaluate.models.engine.engine import Engine
from evaluate.models.engine.identity import pick_device, pick_float
from evaluate.models.engine.loading import load_weights
from evaluate.tasks.protocol import Question
from evaluate.tasks.vqa import Vqa
from optimize.strategies.direct import Prompt
from pipelines.report.terminal import say, show_table

PROMPT = Prompt(template="Question: {instruction?} Short answer:", max_tokens=16)
_SENTENCE = Prompt(template="{instruction} Explain why.", max_tokens=16)
_LONE_PHOTOS = 4
_TURNS = 4
Answers = Callable[[Sequence[Request]], list[str]]


def workload(rows: Sequence[Sample], photos: int, each: int, prompt: Prompt = PROMPT) -> list[Request]:
    images = list(dict.fromkeys(row.images for row in rows))[:photos]
    questions = list(dict.fromkeys(row.instruction for row in rows))
    return [
        prompt.request(Question(questions[(number * each + offset) % len(questions)], image))
        for number, image in enumerate(images)
        for offset in range(each)
    ]


def through(engine: Engine) -> Answers:
    def answers(requests: Sequence[Request]) -> list[str]:
        results = engine.complete(requests)
        if failures := [result for result in results if not isinstance(result, Reply)]:
            raise RuntimeError(failures[0])
        return [result.text for result in results if isinstance(result, Reply)]

    return answers


def rate(name: str, answers: Answers, requests: Sequence[Request]) -> float:
    began = time.perf_counter()
    answers(requests)
    per_second = len(requests) / (time.perf_counter() - began)
    say(f"{name}: {per_second:.3f} requests a second, on {len(requests)}")
    return per_second


def rates_in_turns(*contenders: tuple[Answers, Sequence[Request]]) -> list[float]:
    """Each answers a part of its requests in turn, so that a change in the machine's speed meets them all."""
    seconds = [0.0] * len(contenders)
    for turn in range(_TURNS):
        for number, (answers, requests) in enumerate(contenders):
            part = requests[turn * len(requests) // _TURNS : (turn + 1) * len(requests) // _TURNS]
            began = time.perf_counter()
            answers(part)
            seconds[number] += time.perf_counter() - began
    return [len(requests) / taken for (_, requests), taken in zip(contenders, seconds, strict=True)]


def openvino_rates(python: str, model: str, requests: Sequence[Request]) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump([[request.images[0].name, request.turns[0].text] for request in requests], file)
        file.flush()
        script = Path(__file__).with_name("openvino_loop.py")
        quiet = os.environ | {"CI": "true"}  # turns OpenVINO's telemetry off
        done = subprocess.run(
            [python, "-I", script, model, file.name], stdout=subprocess.PIPE, text=True, check=True, env=quiet
        )
    rates: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return rates


def lone_requests(rows: Sequence[Sample], each: int) -> list[tuple[str, Request]]:
    """For each photo: a first question, more of them, and then some that ask for a sentence."""
    short = workload(rows, _LONE_PHOTOS, each)
    long = workload(rows, _LONE_PHOTOS, each // 4, _SENTENCE)
    requests = []
    for images in dict.fromkeys(request.images for request in short):
        first, *others = (request for request in short if request.images == images)
        requests.append(("a new photo", first))
        requests += [("one more question about it", request) for request in others]
        requests += [("one more, answered in a sentence", request) for request in long if request.images == images]
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/vqav2"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--photos", type=int, default=24)
    parser.add_argument("--instructions", type=int, default=16)
    parser.add_argument("--baseline-requests", type=int, default=16)
    parser.add_argument("--openvino", metavar="PYTHON", help="the Python of an environment with optimum-intel")
    parser.add_argument("--llava", nargs="?", const=32, type=int, metavar="LAYERS", help="a random-weight LLaVA")
    parser.add_argument("--llama-cpp", metavar="URL", help="a llama-server with the same model")
    parser.add_argument("--cache-dir", type=Path, default=Path("artifacts/runs/cache"), help="for scaled photos")
    options = parser.parse_args()

    rows = load(Vqa(), DataSpec(path=options.data), 0, options.cache_dir).samples
    requests = workload(rows, options.photos, options.instructions)
    few = requests[: options.baseline_requests]
    once = requests[:: options.instructions][: options.baseline_requests]
    warm_up = [replace(PROMPT.request(Question("What is this?", rows[-1].images)), max_tokens=2)]
    device = pick_device("auto")
    float_type = pick_float(device)
    spec = LocalModel(name=options.model)
    precision = float_type if options.llava else spec.info().identity["precision"]
    say(
        f"{torch.cuda.get_device_name() if device == 'cuda' else platform.machine()}, {torch.get_num_threads()} threads"
    )

    def weights(dtype: str) -> tuple[Any, Any]:
        return random_llava(options.llava, dtype, device) if options.llava else load_weights(spec, spec.info(), dtype)

    def engine(kind: str) -> Engine:
        if options.llava:
            made = Engine(*weights(kind), int(torch.cuda.mem_get_info()[0] / 2) if device == "cuda" else 2**30)
        else:
            made = LocalModel.model_validate({"name": options.model, "precision": kind}).engine()
        made.complete(warm_up)
        return made

    rates: dict[str, float] = {}
    for kind in dict.fromkeys(["float32", float_type]):
        model, processor = weights(kind)

        def plain(batch: int, model: Any = model, processor: Any = processor) -> Answers:
            return lambda some: generate(model, processor, some, batch)

        plain(1)(warm_up)
        rates[f"loop {kind}"] = rate(f"loop, {kind}", plain(1), few)
        if kind == "float32":
            in_turns = rates_in_turns((through(engine(precision)), requests), (plain(1), few))
        if kind == float_type:
            rates["batched"] = rate(f"batched generate, {kind}", plain(16), few)
            rates["batched once"] = rate("batched generate, each image once", plain(16), once)
        del model, plain

    for kind in dict.fromkeys([precision, float_type]):
        fast = engine(kind)
        before = useful_operations(fast)
        rates[f"engine {kind}"] = rate(f"engine, {kind}", through(fast), requests)
        if kind == precision:
            useful = (useful_operations(fast) - before) * rates[f"engine {kind}"] / len(requests)
            peak = matrix_rate(kind, device)
        del fast
    rates["engine once"] = rate("engine, each image once", through(engine(precision)), once)

    ours = rates[f"engine {precision}"]
    pairs = [
        (f"float32 loop, with the engine in {precision}, in turns", in_turns[0], in_turns[1], "25"),
        (
            f"{float_type} loop, with the engine in {float_type}",
            rates[f"engine {float_type}"],
            rates[f"loop {float_type}"],
            "8",
        ),
        (f"batched generate in {float_type}", ours, rates["batched"], "6"),
        ("batched generate, each image asked once", rates["engine once"], rates["batched once"], "1"),
    ]
    if options.openvino:
        pairs += [
            (f"OpenVINO, {k}", ours, v, "1") for k, v in openvino_rates(options.openvino, options.model, few).items()
        ]
    if options.llama_cpp:
        served = rates_beside(options.llama_cpp, options.model, lone_requests(rows, options.instructions))
        pairs += [(f"llama.cpp, {kind}", *both, "1") for kind, both in served.items()]
    pairs.append((f"the {precision} matrix rate, in G operations", useful / 1e9, peak / 1e9, "0.33"))
    table = [[name, f"{a:.2f}", f"{b:.2f}", f"{a / b:.2f}", target] for name, a, b, target in pairs]
    show_table("Requests a second", ["against", "engine", "other", "ratio", "target"], table)
    if not options.openvino:
        say("OpenVINO was not run; see --openvino.")


if __name__ == "__main__":
    main()
