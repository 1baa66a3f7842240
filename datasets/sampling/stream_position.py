"""Epochs of a fixed number of steps, each of which goes on where the last one stopped in the stream."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, islice, repeat
from typing import Any

from mmproc.core.rng import SeedContext
from .ranks import Ranks
from .schedule import SKIPPED, Handover, Mark, Task
from .streaming import StreamSchedule

Place = tuple[int, int]
"""The number of a pass over the stream, and how many of its tasks are done. A pass has the seeds of that epoch."""
Entry = tuple[Place, Task | None]
"""A task and its place. None marks the end of a pass."""


class StreamPosition:
    """Gives this rank's tasks for each epoch. An epoch whose start is not known is reached by reading up to it."""

    def __init__(
        self,
        schedule: StreamSchedule,
        seed: int,
        ranks: Ranks,
        steps: int,
        is_iterator: bool,
        handover: Handover | None,
    ) -> None:
        """With `is_iterator`, the stream cannot be read again, so it always goes on from where it is."""
        self._schedule, self._seed, self._is_iterator = schedule, seed, is_iterator
        self.ranks, self.steps = ranks, steps
        self.starts: dict[int, Place] = {0: (0, 0)}
        self._resumed: dict[int, tuple[int, Place]] = {}
        """For an epoch that is taken up in its middle: a step, and the place there."""
        self._shortened_pass = handover and handover.rest[0]
        if handover:
            self.starts[handover.epoch] = handover.rest[0], 0
            self._resumed[handover.epoch] = handover.step, self.starts[handover.epoch]
        self._reader: Iterator[Entry] | None = None
        self._place: Place = (0, 0)
        """That of the next entry."""
        self._handed_out: deque[tuple[int, Entry]] = deque()
        """By step, the entries that workers have been given, but perhaps not yet the trainer."""
        self._put_back: deque[Entry] = deque()
        self._owner, self._has_begun = os.getpid(), False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None, "_handed_out": deque(), "_put_back": deque()}

    def close(self) -> None:
        """Close the open file. The next epoch reads up to its start again."""
        self._reader, self._handed_out, self._put_back = None, deque(), deque()

    def resume(self, epoch: int, mark: Mark) -> None:
        """Let `epoch` go on from `mark`, without reading up to it."""
        self._resumed[epoch] = mark.step, (mark.number, mark.done)
        if not mark.step:
            self.starts[epoch] = mark.number, mark.done

    def tasks(self, epoch: int, steps_taken: Callable[[], int]) -> Iterator[Task]:
        """`steps_taken` says how far the trainer has come in them."""
        self._leave_to_parent()
        for earlier in range(max(known for known in self.starts if known <= epoch), epoch):
            deque(self._epoch(earlier, lambda: self.steps), maxlen=0)
        return self._epoch(epoch, steps_taken)

    def leave(self, epoch: int, steps: int, is_latest: bool) -> None:
        """Let the next epoch start after these `steps` of `epoch`. It `is_latest` if `tasks` last gave that epoch."""
        self._leave_to_parent()
        if is_latest and self._reader is not None:
            unused = [entry for step, entry in self._handed_out if step >= steps]
            self._put_back.extendleft(reversed(unused))
            self._handed_out.clear()
            self._place = unused[0][0] if unused else self._place
        else:
            deque(islice(self.tasks(epoch, lambda: steps), steps), maxlen=0)
        self.starts[epoch + 1] = self._place if steps else self.starts[epoch]

    def _leave_to_parent(self) -> None:
        """A forked child must not move its parent's position in a file."""
        if self._owner != os.getpid():
            self._owner = os.getpid()
            self.close()

    def _epoch(self, epoch: int, steps_taken: Callable[[], int]) -> Iterator[Task]:
        step, place = self._resumed.get(epoch, (0, self.starts[epoch]))
        if not step or step > steps_taken():
            step, place = 0, self.starts[epoch]
        if self._reader is None or self._place != place:
            self.close()
            self._place, self._reader = place, self._read(*place)
        self._handed_out.clear()
        yield from repeat(SKIPPED, step)
        while step < self.steps:
            (number, done), task = entry = self._next()
            while self._handed_out and self._handed_out[0][0] < steps_taken():
                self._handed_out.popleft()
            self._handed_out.append((step, entry))
            self._place = (number + 1, 0) if task is None else (number, done + 1)
            if task is not None:
                step += 1
                yield task
            elif done <= step and number != self._shortened_pass:
                # The stream is shorter than an epoch, which the loader fills up.
                self._handed_out.pop()
                break
        self.starts[epoch + 1] = self._place

    def _next(self) -> Entry:
        if self._put_back:
            return self._put_back.popleft()
        reader, self._reader = self._reader, None  # One that raises is of no more use.
        entry = next(reader or iter(()))
        self._reader = reader
        return entry

    def _read(self, first: int, done: int) -> Iterator[Entry]:
        skipped, self._has_begun = 0 if self._is_iterator and self._has_begun else done, True
        for number in count(first):
            for task in self._schedule.tasks(SeedContext(self._seed, number), self.ranks, skipped):
                yield (number, done), task
                done += 1
            yield (number, done), None
            skipped = done = 0
