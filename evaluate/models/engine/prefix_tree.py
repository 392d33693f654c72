"""Keeps track of which prefix each slot of the key-value pool holds."""

import numpy as np

PAD = 0
"""The slot that stays zero. It pads attention, and is the tree's root."""


class PrefixTree:
    """Gives each distinct prefix a slot in the key-value pool, and takes back the ones used longest ago."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slot_of: dict[tuple[int, int], int] = {}
        """Maps an edge, which is a slot and the key of the next token, to that token's slot."""
        self._edge_of: dict[int, tuple[int, int]] = {}
        self._free = list(range(capacity, PAD, -1))
        self._last_used = np.zeros(capacity + 1, dtype=np.int64)
        self._clock = 0

    def match(self, keys: list[int]) -> list[int]:
        """Returns the slots of the longest known prefix, which now counts as just used."""
        path: list[int] = []
        parent = PAD
        for key in keys:
            slot = self._slot_of.get((parent, key))
            if slot is None:
                break
            path.append(slot)
            parent = slot
        self._touch(path)
        return path

    def insert(self, keys: list[int]) -> tuple[list[int], int]:
        """Returns a slot for every token, and how many of the tokens were already known."""
        path = self.match(keys)
        known = len(path)
        for key, slot in zip(keys[known:], self.take(len(keys) - known), strict=True):
            parent = path[-1] if path else PAD
            edge = (parent, key)
            self._slot_of[edge] = slot
            self._edge_of[slot] = edge
            path.append(slot)
        self._touch(path)
        return path, known

    def take(self, count: int) -> list[int]:
        """Hands out slots that stay outside the tree until they are released."""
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
        last_used = self._last_used[held]
        newest_to_go = np.partition(last_used, count - 1)[count - 1]
        for slot in held[last_used <= newest_to_go].tolist():
            del self._slot_of[self._edge_of.pop(slot)]
            self._last_used[slot] = 0
            self._free.append(slot)
