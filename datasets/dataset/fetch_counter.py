"""The epoch of a dataset that is read by a plain DataLoader.

A DataLoader never says that an epoch has begun, so every epoch would repeat the same random numbers. Instead, a
sample's epoch is the number of times it has been fetched, counted in memory that all workers share.
"""

import mmap
import os
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

import numpy as np
import torch.distributed

_SLOTS = 1 << 24
"""Samples past this many share counters. Their seeds still differ each epoch. Untouched pages cost nothing."""
_HEADER = 8
_SIZE = _HEADER + 2 * _SLOTS
_MAX_COUNT = 1 << 16


def _current_rank() -> int:
    is_in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_in_group else int(os.environ.get("RANK", 0))


class FetchCounter:
    def __init__(self, epoch: int | None = None, arena: Any = None, rank: int = 0) -> None:
        self._arena, self._rank = arena, rank
        # Anonymous memory holds no file descriptor, and forked workers share it.
        self._use(mmap.mmap(-1, _SIZE) if arena is None else arena.buffer)
        if epoch is not None:
            self.set_epoch(epoch)

    def _use(self, memory: mmap.mmap) -> None:
        self._fixed_epoch = np.frombuffer(memory, np.int64, 1)
        self._counts = np.frombuffer(memory, np.uint16, _SLOTS, _HEADER)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker shares the counts, for which they move into a file. Any other copy starts its own."""
        if not get_spawning_popen():
            return FetchCounter, (self.epoch,)
        if self._arena is None:
            fixed_epoch, counts = self._fixed_epoch, self._counts
            self._arena = Arena(_SIZE)
            self._use(self._arena.buffer)
            used = np.flatnonzero(counts)
            self._fixed_epoch[:], self._counts[used] = fixed_epoch, counts[used]
        return FetchCounter, (None, self._arena, _current_rank())

    @property
    def epoch(self) -> int | None:
        """The epoch that was set, if one was."""
        return int(self._fixed_epoch[0]) - 1 if self._fixed_epoch[0] else None

    def set_epoch(self, epoch: int) -> None:
        self._fixed_epoch[0] = epoch + 1

    def count(self, indices: Sequence[int]) -> list[int]:
        """Each sample's epoch for this fetch. Ranks do not see each other's fetches, so each has epochs of its own."""
        if self.epoch is not None:
            return [self.epoch] * len(indices)
        first, epochs = _MAX_COUNT * (self._rank or _current_rank()), []
        for index in indices:
            fetches = int(self._counts[index % _SLOTS])
            self._counts[index % _SLOTS] = (fetches + 1) % _MAX_COUNT
            epochs.append(first + fetches)
        return epochs
