"""What 12-megapixel photos cost on their way to an endpoint and into the report, against decoding each once.

python -m benchmarks.photos DATA/everyday/images

The photos are enlarged, and get a sensor's noise. Each is read, asked about 8 times and shown once. The figures are
processor time, less that of the same work on the photos at 1024 pixels.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.files import json_lines
from evaluate.models import HostedModel, Request, Turn
from evaluate.tasks.vqa import Vqa
from pipelines.report import cards
from pipelines.report.terminal import say
from tests.scripted import Endpoint, completion

_LARGE = (4032, 3024)
_SMALL = (1024, 768)
_QUESTIONS = 8


def write_photos(sources: list[Path], folder: Path, size: tuple[int, int]) -> Path:
    folder.mkdir()
    noise = np.random.default_rng(0).normal(0, 4, (size[1], size[0], 1)).astype(np.float32)
    for source in sources:
        pixels = np.asarray(Image.open(source).convert("RGB").resize(size)) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / source.name, quality=92)
    (folder / "rows.jsonl").write_text(json_lines({"image": one.name, "instruction": "what"} for one in sources))
    return folder / "rows.jsonl"


def seconds_for(rows: Path, url: str) -> float:
    began = time.process_time()
    samples = load(Vqa(), DataSpec(path=rows), 0, rows.parent / "cache").samples
    requests = [Request((Turn("user", str(n), row.images),)) for row in samples for n in range(_QUESTIONS)]
    HostedModel(name="m", base_url=url).complete(requests)
    for row in samples:
        cards.address(row.images[0].preview())
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--photos", type=int, default=24)
    given = parser.parse_args()
    sources = sorted(given.images.glob("*.jpg"))[: given.photos]
    with tempfile.TemporaryDirectory() as scratch, Endpoint(lambda _: (200, completion("red"))) as server:
        large, small = (write_photos(sources, Path(scratch, str(size[0])), size) for size in (_LARGE, _SMALL))
        seconds_for(small, server.url)  # imports
        base, first, later = (seconds_for(rows, server.url) for rows in (small, large, large))
        began = time.process_time()
        for source in sources:
            Image.open(large.with_name(source.name)).load()
        decoding = time.process_time() - began
    say(f"Decoding a photo once takes {1000 * decoding / len(sources):.0f} ms.")
    say(
        f"A first run adds {(first - base) / decoding:.2f} times that, and a later one {(later - base) / decoding:.2f}."
    )


if __name__ == "__main__":
    main()
