"""A transformers cache and attention function for tokens of many requests, packed into one row.

Keys and values live in a pool of slots. Each token attends to its own path through the pool, so a shared prefix is
stored once and the linear layers never see padding.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, Cache

PAD = 0
"""The slot that stays zero. It pads attention, and is the tree's root."""
_KEY_STEP = 32
_GATHERED_SLOTS = {"cpu": 2048}
"""Few enough to stay in the processor's cache. An accelerator wants many more."""


class PrefixTree:
    """Gives each distinct prefix a slot in the key-value pool, and takes back the ones used longest ago."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slot_of: dict[tuple[int, int], int] = {}
        self._edge_of: dict[int, tuple[int, int]] = {}
        self._free = list(range(capacity, PAD, -1))
        self._last_used = np.zeros(capacity + 1, dtype=np.int64)
        self._clock = 0

    def match(self, keys: list[int]) -> list[int]:
        """The slots of the longest known prefix, which now counts as just used."""
        path: list[int] = []
        slot: int | None = PAD
        for key in keys:
            slot = self._slot_of.get((path[-1] if path else PAD, key))
            if slot is None:
                break
            path.append(slot)
        self._touch(path)
        return path

    def insert(self, keys: list[int]) -> tuple[list[int], int]:
        """A slot for every token, and how many of them were already known."""
        path = self.match(keys)
        known = len(path)
        for key, slot in zip(keys[known:], self.take(len(keys) - known), strict=True):
            edge = (path[-1] if path else PAD, key)
            self._slot_of[edge], self._edge_of[slot] = slot, edge
            path.append(slot)
        self._touch(path)
        return path, known

    def take(self, count: int) -> list[int]:
        """Slots outside the tree, until they are released."""
        if count > len(self._free):
            self._evict(count - len(self._free))
        return [self._free.pop() for _ in range(count)]

    def release(self, slots: list[int]) -> None:
        self._free += slots

    def _touch(self, path: list[int]) -> None:
        self._clock += 1
        self._last_used[path] = self._clock

    def _evict(self, count: int) -> None:
        # A prefix is touched with every path through it, so what goes by age never leaves a child behind.
        held = np.flatnonzero(self._last_used)
        ages = self._last_used[held]
        for slot in held[ages <= np.partition(ages, count - 1)[count - 1]].tolist():
            del self._slot_of[self._edge_of.pop(slot)]
            self._last_used[slot] = 0
            self._free.append(slot)


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens `start:end` of a sequence whose tokens have the slots `path`."""

    path: list[int]
    start: int
    end: int
    two_way: tuple[range, ...] = ()
    """Runs of tokens that all attend to each other. The span holds each whole, or not at all."""

    def block_at(self, start: int, width: int, step: int) -> tuple[int, int]:
        """Where the block of queries from `start` ends, and where the keys that it sees end."""
        end = min(self.end, start + width, (start // step + 1) * step)
        for run in self.two_way:
            if start in run:
                return min(end, run.stop), run.stop
            if start < run.start:
                end = min(end, run.start)
        return end, end


@dataclass(frozen=True, slots=True)
class _Blocks:
    """Blocks of queries that see equally many keys."""

    queries: Tensor
    """(blocks, width): indices into the packed row. Padding repeats a block's last token."""
    slots: Tensor
    """(blocks, keys)"""
    distance: Tensor
    """(blocks, 1, width, keys): how far back each key lies from each query."""
    ahead: Tensor
    """Of the same shape: whether the key lies beyond the last that the query may see."""


class Layout:
    """Where the tokens of one forward pass are stored, and what each attends to.

    The shapes that a token meets depend on its position alone, never on its neighbours in the batch. So the sums
    run in the same order every time, and rounding to int8 has no differences to amplify.
    """

    def __init__(self, spans: Sequence[Span], width: int, device: torch.device) -> None:
        step = max(_KEY_STEP, width)
        by_length: dict[int, list[tuple[list[int], int, int, int, int]]] = defaultdict(list)
        offset = 0
        for span in spans:
            start = span.start
            while start < span.end:
                end, keys = span.block_at(start, width, step)
                length = math.ceil(keys / step) * step
                two_way_end = keys if any(start in run for run in span.two_way) else 0
                path = span.path[:keys] + [PAD] * (length - keys)
                by_length[length].append((path, start, end - start, offset, two_way_end))
                offset, start = offset + end - start, end
        self.slots = torch.tensor([slot for s in spans for slot in s.path[s.start : s.end]], device=device)
        self.groups: list[_Blocks] = []
        for length, blocks in by_length.items():
            size = max(1, _GATHERED_SLOTS.get(device.type, 65536) // length)
            for first in range(0, len(blocks), size):
                paths, starts, counts, offsets, ends = map(np.array, zip(*blocks[first : first + size], strict=True))
                within = np.minimum(np.arange(width), counts[:, None] - 1)
                distance = (starts[:, None] + within)[:, None, :, None] - np.arange(length)
                ahead = (distance < 0) & (np.arange(length) >= ends[:, None, None, None])
                arrays = (offsets[:, None] + within, paths, distance, ahead)
                self.groups.append(_Blocks(*(torch.from_numpy(array).to(device) for array in arrays)))
        order = np.concatenate([group.queries.flatten().cpu().numpy() for group in self.groups])
        self.unpack = torch.from_numpy(np.unique(order, return_index=True)[1]).to(device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def masks(self, window: int | None, repeats: int, dtype: torch.dtype) -> list[Tensor]:
        if window not in self._masks:
            hidden = [g.ahead | (g.distance >= (window or 2**62)) for g in self.groups]
            masks = [torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf) for mask in hidden]
            self._masks[window] = [mask if mask.shape[2] == 1 else mask.repeat(1, 1, repeats, 1) for mask in masks]
        return self._masks[window]


class PoolCache(Cache):
    """Writes each layer's new keys and values to their slots, and hands the whole pool to `pooled_attention`."""

    def __init__(self, capacity: int) -> None:
        super().__init__(layers=[])
        self._capacity = capacity
        self._pools: dict[int, tuple[Tensor, Tensor]] = {}
        self.slots = torch.empty(0)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if layer_idx not in self._pools:
            self._pools[layer_idx] = (self._allocate(key_states), self._allocate(value_states))
        for pool, states in zip(self._pools[layer_idx], (key_states, value_states), strict=True):
            pool[self.slots] = states[0].transpose(0, 1)
        return self._pools[layer_idx]

    def _allocate(self, states: Tensor) -> Tensor:
        pool = states.new_empty(self._capacity + 1, states.shape[1], states.shape[3])
        pool[PAD] = 0
        return pool


def pooled_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        raise ValueError("its attention is soft-capped or has sinks")
    shared_heads, size = key.shape[1:]
    repeats = query.shape[1] // shared_heads
    packed = query[0].transpose(0, 1)
    masks = layout.masks(options.get("sliding_window"), repeats, query.dtype)
    outputs = []
    for group, bias in zip(layout.groups, masks, strict=True):
        blocks, width = group.queries.shape
        # Heads that share keys are stacked as more queries, which spares copying the keys for each.
        queries = packed[group.queries].transpose(1, 2).reshape(blocks, shared_heads, repeats * width, size)
        keys, values = (
            pool.index_select(0, group.slots.flatten()).unflatten(0, group.slots.shape).transpose(1, 2)
            for pool in (key, value)
        )
        if width == 1:  # with odd sizes, the CPU kernel's sums depend on which thread gets the block
            queries = pad(queries, (0, 0, 0, -repeats % 8))
        output = scaled_dot_product_attention(queries, keys, values, bias, scale=options.get("scaling"))
        output = output[:, :, : repeats * width]
        outputs.append(output.unflatten(2, (repeats, width)).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1))
    return torch.cat(outputs).index_select(0, layout.unpack)[None], None


AttentionInterface.register("pooled", pooled_attention)


@contextmanager
def pooled(decoder: Any) -> Iterator[None]:
    """Let the decoder attend through the pool, and leave it fit for `generate` afterwards."""
    usual = decoder.config._attn_implementation
    decoder.config._attn_implementation = "pooled"
    try:
        yield
    finally:
        decoder.config._attn_implementation = usual
