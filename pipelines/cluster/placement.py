"""Decides how many copies of each local model run, and on what. It refuses what a cluster can never give."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from evaluate.errors import UserError
from evaluate.models.protocol import Model

_OWN_GPU = 0.51
"""The first model's share of a shared GPU. It is over half, so that Ray never puts two of its copies on one."""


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
    """The node that it is pinned to, if no GPU is asked of Ray."""
    gpu_index: int | None = None
    """The node's GPU, where it is not Ray that picks it."""

    @property
    def on_gpu(self) -> bool:
        return bool(self.gpus) or self.gpu_index is not None


def place(models: Mapping[str, Model], nodes: Sequence[Node], most_gpus: int = 0) -> dict[str, list[Place]]:
    """Gives each role a place for each of its copies.

    The first model gets every GPU that the others leave. Models take turns, so they share cores. `most_gpus` is how
    many an autoscaler may bring up. It is asked for one for each copy, and for no more.
    """
    cpus = sum(node.cpus for node in nodes)
    gpus_up = sum(node.gpus for node in nodes)
    gpus = max(gpus_up, most_gpus)
    devices = {role: str(getattr(model, "device", "cpu")) for role, model in models.items()}
    gpu_roles = [role for role, device in devices.items() if device.startswith("cuda") or (device == "auto" and gpus)]
    named = _named_gpus(devices, nodes, gpus_up)
    copies = _count_copies(models, gpu_roles, named, gpus_up)
    unnamed = [index for index in range(gpus_up) if index not in named.values()]
    spare_gpus = cycle(unnamed or range(gpus_up))

    places = {}
    for role, count in copies.items():
        if role not in gpu_roles:
            _check_room(role, count, devices[role], kind="CPU", available=cpus)
            places[role] = _on_cpus(count, nodes)
            continue
        _check_room(role, count, devices[role], kind="GPU", available=gpus)
        threads = max(1, cpus // max(gpus_up, count))
        if named:  # Ray cannot be asked for a certain GPU, so then it picks none of them
            indices = [named[role] if role in named else next(spare_gpus) for _ in range(count)]
            places[role] = [Place(gpus=0, threads=threads, node=nodes[0].id, gpu_index=index) for index in indices]
        else:
            places[role] = [Place(gpus=_share_of_a_gpu(role, gpu_roles, copies, gpus), threads=threads)] * count
    return places


def _count_copies(
    models: Mapping[str, Model], gpu_roles: list[str], named: dict[str, int], gpus_up: int
) -> dict[str, int]:
    """A model has as many copies as its `replicas` say. By default that is one, but the first fills the free GPUs."""
    asked = {role: getattr(model, "replicas", None) for role, model in models.items()}
    copies = {role: count or 1 for role, count in asked.items()}
    if gpu_roles:
        first, *others = gpu_roles
        if first not in named and not asked[first]:
            copies[first] = max(1, gpus_up - sum(copies[role] for role in others))
    return copies


def _check_room(role: str, copies: int, device: str, kind: str, available: int) -> None:
    if copies > available:
        raise UserError(
            f"{role}.replicas={copies} with {role}.device={device} needs a {kind} for each, and the cluster "
            f"has {available}. Lower it, choose another device, or add nodes."
        )


def _on_cpus(copies: int, nodes: Sequence[Node]) -> list[Place]:
    """Deals the copies to the nodes in turn, the largest first. Those on one node divide its cores."""
    largest_first = sorted((node for node in nodes if node.cpus), key=lambda node: -node.cpus)
    hosts = list(islice(cycle(largest_first), copies))
    copies_on = Counter(hosts)
    return [Place(gpus=0, threads=max(1, node.cpus // copies_on[node]), node=node.id) for node in hosts]


def _share_of_a_gpu(role: str, gpu_roles: list[str], copies: dict[str, int], gpus: int) -> float:
    """Each copy gets a whole GPU if there are enough. If not, the others divide what the first model leaves of one."""
    first, *others = gpu_roles
    other_copies = sum(copies[one] for one in others)
    if gpus >= copies[first] + other_copies:
        return 1
    if role == first:
        return _OWN_GPU
    per_cent = int(100 * (1 - _OWN_GPU) / other_copies)  # rounded down, so that the shares fit together
    return per_cent / 100


def _named_gpus(devices: dict[str, str], nodes: Sequence[Node], gpus: int) -> dict[str, int]:
    """Returns the GPU of each role with a device such as cuda:1.

    Only a single machine can honour that. Elsewhere cuda:0 means any GPU.
    """
    named = {role: int(device.removeprefix("cuda:")) for role, device in devices.items() if device.startswith("cuda:")}
    for role, index in named.items():
        if index and len(nodes) > 1:
            raise UserError(f"{role}.device=cuda:{index}: on several nodes Ray picks the GPU. Use {role}.device=cuda.")
        if index and index >= gpus:
            raise UserError(f"{role}.device=cuda:{index} counts from 0, and the cluster has {gpus} GPUs. Use another.")
    return named if len(nodes) == 1 and gpus else {}
