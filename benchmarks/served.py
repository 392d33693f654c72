"""Times `serve` against llama.cpp's server, as one client that waits for each reply sees them."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from evaluate.models import HostedModel, Reply, Request
from pipelines.report.terminal import say

_SAME_PROMPT = 8
"""The tokens by which two chat templates may differ."""


@contextmanager
def serving(*keys: str) -> Iterator[tuple[str, int]]:
    """The base URL and the process id of a new `serve`."""
    command = [sys.executable, "-m", "pipelines.serve", *keys, "port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line.split()[1] for line in process.stdout or () if "base_url" in line), process.pid
        finally:
            process.terminate()


def rates_beside(url: str, model: str, requests: Sequence[tuple[str, Request]]) -> dict[str, tuple[float, float]]:
    """For each kind of request, how many a second `serve` answers, and the server at `url`. They take turns."""
    seconds = defaultdict(list)
    written = defaultdict(list)
    with serving("student=hf", f"student.name={model}") as (own_url, _):
        servers = [HostedModel(name=model, base_url=one, concurrency=1, image_size=512) for one in (own_url, url)]
        for kind, request in requests:
            times, replies = zip(*(_timed(server, request) for server in servers), strict=True)
            ours, theirs = (reply.usage.prompt_tokens for reply in replies)
            if abs(ours - theirs) > _SAME_PROMPT:
                raise RuntimeError(f"The prompts have {ours} and {theirs} tokens. Have the server encode one tile.")
            seconds[kind].append(times)
            written[kind].append([reply.usage.completion_tokens for reply in replies])
    rates = {}
    for kind in seconds:
        ours, theirs = np.mean(seconds[kind], 0)
        tokens = np.mean(written[kind], 0)
        say(f"{kind}: serve {ours:.3f} s for {tokens[0]:.1f} tokens, llama.cpp {theirs:.3f} s for {tokens[1]:.1f}")
        rates[kind] = 1 / ours, 1 / theirs
    return rates


def _timed(server: HostedModel, request: Request) -> tuple[float, Reply]:
    began = time.perf_counter()
    (reply,) = server.complete([request])
    if not isinstance(reply, Reply):
        raise RuntimeError(reply)
    return time.perf_counter() - began, reply
