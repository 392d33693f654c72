"""Decides how many copies of each local model run, and on what. It refuses what a cluster can never give."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from evaluate.errors import UserError
from evaluate.models.protocol import Model

_OWN_GPU = 0.51
"""Over half, so that Ray never puts two of the first model's copies on one GPU."""


@dataclass(frozen=True, slots=True)
class Node:
    id: str
    cpus: int
    gpus: int


@dataclass(frozen=True, slots=True)
class Place:
    gpus: float
    threads: int
    node: str | None = None
    """For a copy on the CPU. Ray finds a GPU itself."""


def place(models: Mapping[str, Model], nodes: Sequence[Node]) -> dict[str, list[Place]]:
    """By role. The first model gets every GPU that the others leave. Models take turns, so they share cores."""
    gpus, cpus = sum(node.gpus for node in nodes), sum(node.cpus for node in nodes)
    devices = {role: str(getattr(model, "device", "cpu")) for role, model in models.items()}
    on_gpu = [role for role, device in devices.items() if device.startswith("cuda") or (device == "auto" and gpus)]
    counts = {role: getattr(model, "replicas", None) or 1 for role, model in models.items()}
    others = sum(counts[role] for role in on_gpu[1:])
    if on_gpu and not getattr(models[on_gpu[0]], "replicas", None):
        counts[on_gpu[0]] = max(1, gpus - others)
    places = {}
    for role, count in counts.items():
        kind, there = ("GPU", gpus) if role in on_gpu else ("CPU", cpus)
        if count > there:
            raise UserError(
                f"{role}.replicas={count} with {role}.device={devices[role]} needs a {kind} for each, and the cluster "
                f"has {there}. Lower it, choose another device, or add nodes."
            )
        if role in on_gpu:
            shared = _OWN_GPU if role == on_gpu[0] else int(100 * (1 - _OWN_GPU) / others) / 100
            share = 1.0 if gpus >= counts[on_gpu[0]] + others else shared
            places[role] = [Place(share, max(1, cpus // max(gpus, count)))] * count
        else:
            turns = cycle(sorted((node for node in nodes if node.cpus), key=lambda node: -node.cpus))
            hosts = [next(turns) for _ in range(count)]
            places[role] = [Place(0, max(1, node.cpus // Counter(hosts)[node]), node.id) for node in hosts]
    return places
