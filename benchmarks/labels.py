"""Runs `optimize` on labels or fields, as a user would. Then it asks `serve` about every test row, and times answers.

    python -m benchmarks.labels DATA/catalogue/rows.jsonl
    python -m benchmarks.labels DATA/catalogue/rows.jsonl search.portable=true
    python -m benchmarks.labels DATA/catalogue/fields.jsonl
    python -m benchmarks.labels DATA/vqarad/rows.jsonl data.limit=700

Further arguments are keys of `optimize`. The same command resumes from the cache.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI

from evaluate.data.dataset import DataSpec, load
from evaluate.data.images import as_address
from evaluate.data.sample import Sample, by_group
from evaluate.files import digest, read_json
from evaluate.replies import json_object
from evaluate.tasks.vqa import Vqa
from optimize.experience import Experience
from optimize.strategies.direct import Direct

_TIMED_PHOTOS = 24


def served_answers(experience: Path, rows: Sequence[Sample]) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    keys = [f"experience={experience}", f"port={port}"]
    with subprocess.Popen([sys.executable, "-m", "pipelines.serve", *keys], stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(0.5)
            client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")

            def ask(row: Sample) -> str:
                photo = {"type": "image_url", "image_url": {"url": as_address(row.images[0].read())}}
                messages = [{"role": "user", "content": [photo, {"type": "text", "text": row.instruction}]}]
                return client.chat.completions.create(model="student", messages=messages).choices[0].message.content

            with ThreadPoolExecutor(8) as clients:
                return list(clients.map(ask, rows))
        finally:
            server.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def time_ratio(experience: Experience, rows: Sequence[Sample]) -> float:
    """Against the user's own prompt, one request at a time. Each has a model of its own, so every photo is new."""
    plain = experience.changed(strategy=Direct(prompt=experience.direct_prompt()))
    entries = {"plain": (plain, experience.own_model()), "learned": (experience, experience.own_model())}
    seconds = dict.fromkeys(entries, 0.0)
    photos = list(by_group(rows).values())[: _TIMED_PHOTOS + 1]
    for number, about_one in enumerate(photos):
        row = about_one[number % len(about_one)]
        for name, (one, model) in entries.items():
            began = time.perf_counter()
            one.answer(row.images[0], row.instruction, model)
            if number > 0:  # the first request loads the model
                seconds[name] += time.perf_counter() - began
    return seconds["learned"] / seconds["plain"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--cache-dir", type=Path, default=Path("artifacts/runs/cache"))
    parser.add_argument("--output-dir", type=Path)
    given = parser.parse_args()

    folder = given.output_dir or Path("artifacts/runs", f"labels-{digest([str(given.rows), given.keys])[:8]}")
    keys = [f"data.path={given.rows}", f"cache_dir={given.cache_dir}", f"output_dir={folder}", *given.keys]
    subprocess.run([sys.executable, "-m", "pipelines.optimize", *keys], check=True)
    calls = max(one["calls_spent"] or 0 for one in read_json(folder / "summary.json")["candidates"])
    print(f"Learning took {calls:,} student calls.")

    lines = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    tested = {line["id"]: line["prediction"] for line in lines if line["strategy"] == "selected"}
    rows = [row for row in load(Vqa(), DataSpec(path=given.rows), 0, given.cache_dir).samples if row.id in tested]
    answers = served_answers(folder / "experience.json", rows)
    alike = sum(answer == tested[row.id] for row, answer in zip(rows, answers, strict=True))
    print(f"serve gives the test's answer on {alike} of {len(rows)} rows.")
    if isinstance(rows[0].target, dict):
        print(f"{sum(json_object(answer) is not None for answer in answers)} of its replies are a JSON object.")
    ratio = time_ratio(Experience.load(folder / "experience.json"), rows)
    print(f"An answer about a new photo takes {ratio:.2f} times as long as with the usual prompt.")


if __name__ == "__main__":
    main()
