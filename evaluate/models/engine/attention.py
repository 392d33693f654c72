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

from evaluate.models.engine.prefix_tree import PAD

_KEY_STEP = 32
"""The keys that a query sees are padded to a multiple of this, so that many queries share one shape."""
_GATHERED_ON_CPU = 2048
"""So many slots are gathered at a time, which is few enough to stay in the processor's cache."""
_GATHERED_ON_ACCELERATOR = 65536
_NO_WINDOW = 2**62
"""No key lies this far back."""
_QUERY_STEP = 8
"""A single token's queries are padded to a multiple of this. Else the CPU kernel's sums vary with the thread."""


@dataclass(frozen=True, slots=True)
class Span:
    """The tokens `start:end` of a sequence whose tokens have the slots `path`."""

    path: list[int]
    start: int
    end: int
    two_way: tuple[range, ...] = ()
    """Runs of tokens that all attend to each other. The span holds each whole, or not at all."""

    def block_at(self, start: int, width: int, step: int) -> tuple[int, int]:
        """Says where the block of queries from `start` ends, and where the keys that it sees end."""
        next_step = (start // step + 1) * step
        end = min(self.end, start + width, next_step)
        for run in self.two_way:
            if start in run:
                return min(end, run.stop), run.stop
            if start < run.start:
                end = min(end, run.start)
        return end, end


@dataclass(slots=True)
class _Block:
    """Neighbouring tokens of one sequence, whose queries attend together."""

    slots: list[int]
    """The slots of the keys that they see, with padding."""
    start: int
    """The index of the first of them in its sequence."""
    count: int
    offset: int
    """The index of the first of them in the packed row."""
    two_way_end: int
    """They see all keys before this index, also later ones. It is 0 unless they are in a two-way run."""


@dataclass(frozen=True, slots=True)
class _Group:
    """Blocks of queries that see equally many keys."""

    queries: Tensor
    """(blocks, width): indices into the packed row. Padding repeats a block's last token."""
    slots: Tensor
    """(blocks, keys)"""
    distance: Tensor
    """(blocks, 1, width, keys): how far back each key lies from each query."""
    ahead: Tensor
    """(blocks, 1, width, keys): whether the key lies beyond the last that the query may see."""

    @classmethod
    def of(cls, blocks: Sequence[_Block], width: int, device: torch.device) -> "_Group":
        starts = np.array([block.start for block in blocks])
        counts = np.array([block.count for block in blocks])
        offsets = np.array([block.offset for block in blocks])
        two_way_ends = np.array([block.two_way_end for block in blocks])
        slots = np.array([block.slots for block in blocks])

        within_block = np.minimum(np.arange(width), counts[:, None] - 1)
        query_indices = starts[:, None] + within_block
        key_indices = np.arange(slots.shape[1])
        distance = query_indices[:, None, :, None] - key_indices
        ahead = (distance < 0) & (key_indices >= two_way_ends[:, None, None, None])
        return cls(
            queries=torch.from_numpy(offsets[:, None] + within_block).to(device),
            slots=torch.from_numpy(slots).to(device),
            distance=torch.from_numpy(distance).to(device),
            ahead=torch.from_numpy(ahead).to(device),
        )

    def mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """Returns what is added to the scores, for `repeats` heads that are stacked as more queries."""
        hidden = self.ahead | (self.distance >= (window or _NO_WINDOW))
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        width = mask.shape[2]
        return mask if width == 1 else mask.repeat(1, 1, repeats, 1)  # a single row is broadcast


def _blocks_by_length(spans: Sequence[Span], width: int) -> dict[int, list[_Block]]:
    """Cuts the spans into blocks of at most `width` tokens, and sorts those by how many padded keys they see."""
    step = max(_KEY_STEP, width)
    by_length: dict[int, list[_Block]] = defaultdict(list)
    offset = 0
    for span in spans:
        start = span.start
        while start < span.end:
            end, keys = span.block_at(start, width, step)
            length = math.ceil(keys / step) * step
            slots = span.path[:keys] + [PAD] * (length - keys)
            two_way_end = keys if any(start in run for run in span.two_way) else 0
            count = end - start
            by_length[length].append(_Block(slots, start, count, offset, two_way_end))
            offset += count
            start = end
    return by_length


class Layout:
    """Where the tokens of one forward pass are stored, and what each attends to.

    The shapes that a token meets depend on its position alone, never on its neighbours in the batch. So the sums
    run in the same order every time, and rounding to int8 has no differences to amplify.
    """

    def __init__(self, spans: Sequence[Span], width: int, device: torch.device) -> None:
        written = [slot for span in spans for slot in span.path[span.start : span.end]]
        self.slots = torch.tensor(written, device=device)
        """The slot of each token in the packed row."""
        gathered = _GATHERED_ON_CPU if device.type == "cpu" else _GATHERED_ON_ACCELERATOR
        self.groups: list[_Group] = []
        for length, blocks in _blocks_by_length(spans, width).items():
            size = max(1, gathered // length)
            for first in range(0, len(blocks), size):
                self.groups.append(_Group.of(blocks[first : first + size], width, device))
        order = np.concatenate([group.queries.flatten().cpu().numpy() for group in self.groups])
        _, first_places = np.unique(order, return_index=True)
        self.unpack = torch.from_numpy(first_places).to(device)
        """For each token in the packed row, its place among the outputs of all the groups."""
        self._masks: dict[int | None, list[Tensor]] = {}

    def masks(self, window: int | None, repeats: int, dtype: torch.dtype) -> list[Tensor]:
        """Returns each group's mask. Layers with the same sliding window share them."""
        if window not in self._masks:
            self._masks[window] = [group.mask(window, repeats, dtype) for group in self.groups]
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
    """Attends as transformers' own functions do. `key` and `value` are the whole pool, and `layout` is the mask."""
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
        keys = _gathered(key, group.slots)
        values = _gathered(value, group.slots)
        if width == 1:
            queries = pad(queries, (0, 0, 0, -repeats % _QUERY_STEP))
        output = scaled_dot_product_attention(queries, keys, values, bias, scale=options.get("scaling"))
        output = output[:, :, : repeats * width].unflatten(2, (repeats, width))
        # From (blocks, shared heads, repeats, width, size) to (tokens, heads, size).
        outputs.append(output.permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1))
    return torch.cat(outputs).index_select(0, layout.unpack)[None], None


def _gathered(pool: Tensor, slots: Tensor) -> Tensor:
    """Reads the slots, given as (blocks, keys), from a pool. The result is (blocks, heads, keys, size)."""
    return pool.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)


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
