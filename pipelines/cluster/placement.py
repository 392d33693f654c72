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
    """The share of a GPU that is asked of Ray, which picks one and hides the others."""
    threads: int
    node: str | None = None
    """Where nothing is asked of Ray."""
    gpu_index: int | None = None
    """The node's GPU, where it is not Ray that picks it."""

    @property
    def on_gpu(self) -> bool:
        return bool(self.gpus) or self.gpu_index is not None


def place(models: Mapping[str, Model], nodes: Sequence[Node], most_gpus: int = 0) -> dict[str, list[Place]]:
    """By role. The first model gets every GPU that the others leave. Models take turns, so they share cores.

    `most_gpus` is how many an autoscaler may bring up. It is asked for one for each copy, and for no more.
    """
    cpus, gpus_up = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    gpus = max(gpus_up, most_gpus)
    devices = {role: str(getattr(model, "device", "cpu")) for role, model in models.items()}
    on_gpu = [role for role, device in devices.items() if device.startswith("cuda") or (device == "auto" and gpus)]
    counts = {role: getattr(model, "replicas", None) or 1 for role, model in models.items()}
    named = _named_gpus(devices, nodes, gpus_up)
    others = sum(counts[role] for role in on_gpu[1:])
    if on_gpu and on_gpu[0] not in named and not getattr(models[on_gpu[0]], "replicas", None):
        counts[on_gpu[0]] = max(1, gpus_up - others)
    unnamed = cycle([index for index in range(gpus_up) if index not in named.values()] or range(gpus_up))
    places = {}
    for role, count in counts.items():
        kind, there = ("GPU", gpus) if role in on_gpu else ("CPU", cpus)
        if count > there:
            raise UserError(
                f"{role}.replicas={count} with {role}.device={devices[role]} needs a {kind} for each, and the cluster "
                f"has {there}. Lower it, choose another device, or add nodes."
            )
        threads = max(1, cpus // max(gpus_up, count))
        if role not in on_gpu:
            turns = cycle(sorted((node for node in nodes if node.cpus), key=lambda node: -node.cpus))
            hosts = [next(turns) for _ in range(count)]
            places[role] = [Place(0, max(1, node.cpus // Counter(hosts)[node]), node.id) for node in hosts]
        elif named:
            indices = [named[role] if role in named else next(unnamed) for _ in range(count)]
            places[role] = [Place(0, threads, nodes[0].id, index) for index in indices]
        elif gpus >= counts[on_gpu[0]] + others:
            places[role] = [Place(1, threads)] * count
        else:
            share = _OWN_GPU if role == on_gpu[0] else int(100 * (1 - _OWN_GPU) / others) / 100
            places[role] = [Place(share, threads)] * count
    return places


def _named_gpus(devices: dict[str, str], nodes: Sequence[Node], gpus: int) -> dict[str, int]:
    """The roles with a device such as cuda:1, which only one machine can honour. Elsewhere cuda:0 means any GPU."""
    named = {role: int(device.removeprefix("cuda:")) for role, device in devices.items() if device.startswith("cuda:")}
    for role, index in named.items():
        if index and len(nodes) > 1:
            raise UserError(f"{role}.device=cuda:{index}: on several nodes Ray picks the GPU. Use {role}.device=cuda.")
        if index and index >= gpus:
            raise UserError(f"{role}.device=cuda:{index} counts from 0, and the cluster has {gpus} GPUs. Use another.")
    return named if len(nodes) == 1 and gpus else {}
