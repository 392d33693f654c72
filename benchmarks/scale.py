"""How reading and learning grow with the data. The student is a stand-in on loopback, so only our own work is timed.

python -m benchmarks.scale
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from evaluate.files import json_lines
from pipelines.report.terminal import show_table
from tests.commands import ROOT, hosted, read
from tests.scripted import Endpoint, world_endpoint


def write_rows(folder: Path, count: int, per_photo: int) -> str:
    rows = []
    for number in range(count):
        photo = number // per_photo
        vague = number % 3 > 0
        if not (folder / f"{photo}.png").exists():
            Image.new("RGB", (8, 8), (photo % 256, photo // 256, 0)).save(folder / f"{photo}.png")
        clear = f"What colour is item {number}?"
        labels = {"instruction": f"thingy {number}, shade", "ambiguous": True, "clear": clear} if vague else {}
        rows.append({"image": f"{photo}.png", "instruction": clear, "answers": [f"colour{number}"] * 10, **labels})
    (folder / f"{count}.jsonl").write_text(json_lines(rows))
    return f"data.path={count}.jsonl"


def timed(folder: Path, *command: str, source: Path = ROOT) -> tuple[float, float]:
    """Seconds, and the peak of the memory of all its processes in MB."""
    began = time.perf_counter()
    peak = 0
    options = {"cwd": folder, "stdout": subprocess.DEVNULL, "env": os.environ | {"PYTHONPATH": str(source)}}
    process = psutil.Popen([sys.executable, "-m", *command], **options)
    while process.poll() is None:
        try:
            peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(recursive=True)]))
        except psutil.NoSuchProcess:  # one ended while they were added up
            continue
        time.sleep(0.5)
    assert process.returncode == 0
    return time.perf_counter() - began, peak / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Endpoint(world_endpoint(extras=True)) as server:
        folder = Path(scratch)
        seconds, megabytes = timed(folder, "pipelines.preview", write_rows(folder, 100_000, 5))
        table = [["preview, 100,000 rows", "", f"{seconds:.0f}", f"{megabytes:.0f}"]]
        for count in (1000, 10_000):
            places = [f"output_dir=out{count}", f"cache_dir=cache{count}"]
            seconds, megabytes = timed(
                folder, "pipelines.optimize", write_rows(folder, count, 3), *hosted(server), *places
            )
            summary = read(folder / f"out{count}/summary.json")
            learning = max(one["calls_spent"] or 0 for one in summary["candidates"])
            calls = f"{learning:,} + {summary['cost']['student_calls'] - learning:,}"
            table.append([f"optimize, {count:,} rows", calls, f"{seconds:.0f}", f"{megabytes:.0f}"])
    show_table("Scale", ["", "student calls, to learn and to test", "seconds", "MB"], table)


if __name__ == "__main__":
    main()
