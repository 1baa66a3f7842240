"""The seeds of a dataset that other code reads: a user's `__getitem__`, or a plain DataLoader."""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

import numpy as np
import torch.distributed

from mmproc.core.rng import SeedContext, preserve_global_rngs, seed_global_rngs
from mmproc.core.stats import Stats

_SLOTS = 1 << 24
"""Samples past this many share counters. Their seeds still differ each epoch. Untouched pages cost nothing."""
_HEADER = 8
_SIZE = _HEADER + 2 * _SLOTS
_MAX_COUNT = 1 << 16


@dataclass
class FetchScope:
    """A user's `__getitem__` runs inside one. Any of our datasets that it reads takes its seeds from here."""

    seeding: SeedContext
    stats: Stats | None
    """Where their counts go, if the loader takes them."""
    _index: int = 0
    _reads: int = 0

    def begin(self, index: int, stage: str = "__getitem__") -> None:
        """Start on a sample, and seed the global generators for it."""
        self._index, self._reads = index, 0
        seed_global_rngs(self.seeding.for_samples(stage, [index])[0])

    def seeding_for(self, samples: list[Any]) -> SeedContext:
        """A sample that is only passed on keeps its seeds. A second view of it, or another sample, gets new ones."""
        self._reads += 1
        is_passed_on = self._reads == 1 and samples == [self._index]
        return self.seeding if is_passed_on else self.seeding.branch(f"read {self._reads} for {self._index}")


current_scope: ContextVar[FetchScope | None] = ContextVar("fetch_scope", default=None)


@contextmanager
def fetch_scope(seeding: SeedContext, stats: Stats | None = None) -> Iterator[FetchScope]:
    token = current_scope.set(scope := FetchScope(seeding, stats))
    try:
        with preserve_global_rngs():
            yield scope
    finally:
        current_scope.reset(token)


def _current_rank() -> int:
    is_in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_in_group else int(os.environ.get("RANK", 0))


class FetchCounter:
    """Counts how often each sample has been fetched, in memory that all workers share.

    A DataLoader never says that an epoch has begun, so every epoch would repeat the same random numbers. Instead, this
    count is the sample's epoch.
    """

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
