"""The epoch of a dataset that is read by something other than our loader.

A plain DataLoader never says that an epoch has begun, so every epoch would repeat the same draws. Instead, a
sample's epoch is the number of times it has been fetched, counted in memory that all workers share.
"""

from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

import numpy as np

_SLOTS = 1 << 24
"""Samples past this many share counters. Their draws still differ each epoch. Untouched pages cost nothing."""


class Visits:
    def __init__(self, epoch: int | None = None, arena: Any = None) -> None:
        self._arena: Any = arena or Arena(8 + 2 * _SLOTS)
        self._told = np.frombuffer(self._arena.buffer, np.int64, 1)
        self._counts = np.frombuffer(self._arena.buffer, np.uint16, _SLOTS, 8)
        if epoch is not None:
            self.set_epoch(epoch)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker shares the counts. Any other copy starts its own."""
        return Visits, ((None, self._arena) if get_spawning_popen() else (self.epoch,))

    @property
    def epoch(self) -> int | None:
        """The epoch that was set, if one was."""
        return int(self._told[0]) - 1 if self._told[0] else None

    def set_epoch(self, epoch: int) -> None:
        self._told[0] = epoch + 1

    def count(self, indices: Sequence[int]) -> list[int]:
        """Each sample's epoch for this visit."""
        if self.epoch is not None:
            return [self.epoch] * len(indices)
        epochs = []
        for index in indices:
            epochs.append(int(self._counts[index % _SLOTS]))
            self._counts[index % _SLOTS] = (epochs[-1] + 1) & 0xFFFF
        return epochs
