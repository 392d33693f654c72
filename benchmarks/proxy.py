"""What `serve` adds to a request, whether it mixes up clients, and whether its memory grows.

python -m benchmarks.proxy

The endpoint is a stand-in on loopback that answers at once, with a hash of the photo and the text that it was sent.
The experience rewrites vague requests, and every request has a photo of its own. The client, the proxy and the
endpoint are three processes.
"""

import argparse
import asyncio
import base64
import io
import json
import multiprocessing
import re
import socket
import statistics
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import psutil
from fastapi import FastAPI, Request, Response
from PIL import Image

from benchmarks.served import serving
from pipelines.proxy import app
from pipelines.proxy.student import new_completion
from pipelines.report.terminal import show_facts, show_table

EXPERIENCE = Path(__file__).with_name("proxy_experience.json")
"""Learned on the built-in set. The stand-in endpoint depends on its requests, so it is not the one that ships."""
CLEAR = "What color is the object number {}?"
VAGUE = "gimme the tint of thingy {}, you know"
CLIENTS = 64


def mark_of(url: str, text: str) -> str:
    """The end of a JPEG is the same with or without its metadata."""
    ending = base64.b64decode(url[-400:])[-200:]
    return f"{zlib.crc32(ending)} {re.findall(r'[0-9]+', text)[-1]}"


def endpoint(listener: socket.socket) -> None:
    routes = FastAPI()

    @routes.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        body = json.loads(await request.body())
        image, words = body["messages"][-1]["content"]
        text = mark_of(image["image_url"]["url"], words["text"])
        if words["text"].startswith("Rewrite"):
            text = CLEAR.format(text.split()[-1])
        if not body.get("stream"):
            return Response(json.dumps(new_completion("m", text)), media_type="application/json")
        chunk = {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": "stop"}]}
        return Response(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")

    app.run(routes, listener)


class Photos:
    """JPEG files of 200 KB and 1024 by 768 pixels, which differ in their last pixels."""

    def __init__(self) -> None:
        noise = np.random.default_rng(0).integers(0, 256, (192, 256, 3), np.uint8)
        image = Image.fromarray(noise).resize((1024, 768), Image.Resampling.BICUBIC)
        files = []
        for quality in range(30, 96):
            image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
            files.append(buffer.getvalue())
        self.file = next(file for file in files if len(file) >= 200_000)

    def request(self, number: int, wording: str, stream: bool = False) -> tuple[bytes, str]:
        """A body, and the answer that belongs to it."""
        data = self.file[:-12] + b"%010d" % number + self.file[-2:]
        url = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
        text = wording.format(number)
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        body = {"model": "m", "messages": [{"role": "user", "content": content}], "stream": stream}
        return json.dumps(body).encode(), mark_of(url, text)


@contextmanager
def servers() -> Iterator[tuple[str, str, psutil.Process]]:
    """The endpoint's address, the proxy's, and the proxy's process."""
    listener = app.listen("127.0.0.1", 0)
    upstream = multiprocessing.Process(target=endpoint, args=[listener], daemon=True)
    upstream.start()
    direct = app.base_url(listener)
    keys = [f"experience={EXPERIENCE}", "student=vllm", "student.name=m", f"student.base_url={direct}"]
    try:
        with serving(*keys) as (proxied, pid):
            yield f"{direct}/chat/completions", f"{proxied}/chat/completions", psutil.Process(pid)
    finally:
        upstream.terminate()


def answer_in(response: httpx2.Response) -> str:
    if response.headers["content-type"] == "application/json":
        return str(response.raise_for_status().json()["choices"][0]["message"]["content"])
    return str(json.loads(response.text.splitlines()[0].removeprefix("data:"))["choices"][0]["delta"]["content"])


def latency(photos: Photos, direct: str, proxied: str, rounds: int) -> None:
    """The ways take turns, so that a busy moment of the machine hits them all."""
    ways = {
        "straight to the endpoint": (direct, CLEAR, False, 0),
        "no rewrite": (proxied, CLEAR, False, 1),
        "no rewrite, streamed": (proxied, CLEAR, True, 1),
        "with a rewrite, which is one more call": (proxied, VAGUE, False, 2),
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    with httpx2.Client(timeout=60) as client:
        for number in range(rounds * len(ways)):
            name = list(ways)[number % len(ways)]
            url, wording, stream, calls = ways[name]
            body, expected = photos.request(number, wording, stream)
            began = time.perf_counter()
            response = client.post(url, content=body, headers={"X-Visual-O1-Steps": "true"})
            times[name].append(1000 * (time.perf_counter() - began))
            if answer_in(response) != expected or response.text.count('"name":') != calls:
                sys.exit(f"{name}: expected {expected!r} after {calls} calls, and got {response.text}")
    base = statistics.median(times["straight to the endpoint"])
    rows = [
        [name, *(f"{ms:.1f}" for ms in (np.median(taken), np.median(taken) - base, np.quantile(taken, 0.99)))]
        for name, taken in times.items()
    ]
    title = f"{rounds} requests each, one at a time, with a photo of {len(photos.file) // 1000} KB"
    show_table(title, ["", "median ms", "added ms", "99th percentile ms"], rows)


async def load(photos: Photos, proxied: str, proxy: psutil.Process, requests: int) -> None:
    """Half of the requests need a rewrite, and a third are streamed."""
    numbers = iter(range(1, requests + 1))
    wrong = list[int]()
    memory = dict[str, Any]()

    async def client() -> None:
        async with httpx2.AsyncClient(timeout=60) as http:
            for number in numbers:
                body, expected = photos.request(number, VAGUE if number % 2 else CLEAR, stream=number % 3 == 0)
                response = await http.post(proxied, content=body)
                if response.headers.get("x-visual-o1") != "applied" or answer_in(response) != expected:
                    wrong.append(number)
                if number % (requests // 10) == 0:
                    memory[f"MB after {number}"] = f"{proxy.memory_info().rss / 1e6:.0f}"

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    rate = requests / (time.perf_counter() - began)
    facts = {"mixed up or failed": str(len(wrong)), "requests a second": f"{rate:.0f}"}
    show_facts(f"{requests} requests from {CLIENTS} clients at once", facts | memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=500, help="timed requests of each kind")
    parser.add_argument("--requests", type=int, default=10_000, help="requests under load")
    options = parser.parse_args()
    photos = Photos()
    with servers() as (direct, proxied, proxy):
        latency(photos, direct, proxied, options.rounds)
        asyncio.run(load(photos, proxied, proxy, max(options.requests, 10)))


if __name__ == "__main__":
    main()
