"""The epoch of a dataset that is read by a plain DataLoader.

A DataLoader never says that an epoch has begun, so every epoch would repeat the same draws. Instead, a sample's
epoch is the number of times it has been fetched, counted in memory that all workers share.
"""

import inspect
import mmap
import os
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

import numpy as np
import torch.distributed
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from .ranks import in_process_group

_SLOTS = 1 << 24
"""Samples past this many share counters. Their draws still differ each epoch. Untouched pages cost nothing."""
_HEADER = 8
_SIZE = _HEADER + 2 * _SLOTS
_MOST_VISITS = 1 << 16
_FETCH = _MapDatasetFetcher.fetch.__code__


def in_plain_data_loader() -> bool:
    """A wrapper such as ConcatDataset indexes a dataset just as a person does, so only the call stack can tell."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _FETCH:
        frame = frame.f_back
    return frame is not None


def _current_rank() -> int:
    return torch.distributed.get_rank() if in_process_group() else int(os.environ.get("RANK", 0))


class Visits:
    def __init__(self, epoch: int | None = None, arena: Any = None, rank: int = 0) -> None:
        self._arena, self._rank = arena, rank
        # Anonymous memory holds no file descriptor, and forked workers share it.
        self._use(mmap.mmap(-1, _SIZE) if arena is None else arena.buffer)
        if epoch is not None:
            self.set_epoch(epoch)

    def _use(self, memory: mmap.mmap) -> None:
        self._told = np.frombuffer(memory, np.int64, 1)
        self._counts = np.frombuffer(memory, np.uint16, _SLOTS, _HEADER)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker shares the counts, for which they move into a file. Any other copy starts its own."""
        if not get_spawning_popen():
            return Visits, (self.epoch,)
        if self._arena is None:
            told, counts = self._told, self._counts
            self._arena = Arena(_SIZE)
            self._use(self._arena.buffer)
            used = np.flatnonzero(counts)
            self._told[:], self._counts[used] = told, counts[used]
        return Visits, (None, self._arena, _current_rank())

    @property
    def epoch(self) -> int | None:
        """The epoch that was set, if one was."""
        return int(self._told[0]) - 1 if self._told[0] else None

    def set_epoch(self, epoch: int) -> None:
        self._told[0] = epoch + 1

    def count(self, indices: Sequence[int]) -> list[int]:
        """Each sample's epoch for this visit. Ranks do not see each other's visits, so each has epochs of its own."""
        if self.epoch is not None:
            return [self.epoch] * len(indices)
        first, epochs = _MOST_VISITS * (self._rank or _current_rank()), []
        for index in indices:
            visits = int(self._counts[index % _SLOTS])
            self._counts[index % _SLOTS] = (visits + 1) % _MOST_VISITS
            epochs.append(first + visits)
        return epochs
