"""Epochs of a fixed number of steps, each of which goes on where the last one stopped in the stream."""

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mmproc.core.rng import SeedContext
from .ranks import Ranks
from .schedule import Task
from .streaming import StreamSchedule

Place = tuple[int, int]
"""The number of a pass over the stream, and how many of its tasks are done. A pass has the seeds of that epoch."""


class StreamPosition:
    """Gives this rank's tasks for each epoch. An epoch whose start is not known is reached by reading up to it."""

    def __init__(self, schedule: StreamSchedule, seed: int, ranks: Ranks, steps: int, is_iterator: bool) -> None:
        """With `is_iterator`, the stream cannot be read again, so it always goes on from where it is."""
        self._schedule, self._seed, self._is_iterator = schedule, seed, is_iterator
        self.ranks, self.steps = ranks, steps
        self.starts: dict[int, Place] = {0: (0, 0)}
        self._reader: tuple[Place, Iterator[Task]] | None = None
        self._latest: tuple[int, Iterator[Task]] | None = None
        self._owner, self._has_begun = os.getpid(), False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None, "_latest": None}

    def close(self) -> None:
        """Close the open file. The next epoch reads up to its start again."""
        self._reader = self._latest = None

    def tasks(self, epoch: int) -> Iterator[Task]:
        if self._owner != os.getpid():  # A forked child must not move its parent's position in a file.
            self._owner = os.getpid()
            self.close()
        if self._latest and self._latest[0] < epoch:
            deque(self._latest[1], maxlen=0)
        for earlier in range(max(known for known in self.starts if known <= epoch), epoch):
            deque(self._epoch(earlier), maxlen=0)
        self._latest = epoch, self._epoch(epoch)
        return self._latest[1]

    def _epoch(self, epoch: int) -> Iterator[Task]:
        number, done = self.starts[epoch]
        tasks, steps = self._open((number, done)), 0
        while steps < self.steps:
            if (task := next(tasks, None)) is not None:
                done, steps = done + 1, steps + 1
                yield task
                continue
            has_had_all = done <= steps
            number, done = number + 1, 0
            tasks = self._open((number, done))
            if has_had_all:  # The stream is shorter than an epoch, which the loader fills up.
                break
        self.starts[epoch + 1], self._reader = (number, done), ((number, done), tasks)

    def _open(self, place: Place) -> Iterator[Task]:
        reader, self._reader = self._reader, None
        if reader and reader[0] == place:
            return reader[1]
        tasks = self._schedule.tasks(SeedContext(self._seed, place[0]), self.ranks)
        skipped, self._has_begun = 0 if self._is_iterator and self._has_begun else place[1], True
        return islice(tasks, skipped, None)
