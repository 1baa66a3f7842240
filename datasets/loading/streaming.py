"""The tasks of an epoch, for one rank, on a stream.

The loader's own process reads the raw records and hands them to the workers. That is what makes the batches the
same for any number of workers, and keeps a stream that knows nothing of workers from being repeated.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from ...core.errors import DataError
from ...core.iteration import groups_of
from ...core.randomness import Draws, borrowed_globals, seed_globals
from ..sources.records import Stream, Streamed
from .lengths import Ruler
from .sampling import Grouping, generator_for
from .schedule import Ranks, Task

_READ_AT_ONCE = 32


class StreamSchedule:
    def __init__(self, dataset: Any, stream: Stream, grouping: Grouping, ranks: Ranks, buffer_size: int) -> None:
        self._stream = stream
        self._grouping, self._ranks, self._buffer_size = grouping, ranks, buffer_size
        self._ruler = Ruler(dataset, grouping.bucket_by) if grouping.bucket_by else None

    def tasks(self, draws: Draws) -> Iterator[Task]:
        return self._tasks(draws, self._ranks, self._grouping)

    def spares(self, draws: Draws) -> Iterator[Task]:
        """The whole stream once more: for a step that would otherwise have no samples."""
        draws = draws.branch(f"spares of rank {self._ranks.rank}")
        return self._tasks(draws, Ranks(0, 1), replace(self._grouping, drop_last=False))

    def _tasks(self, draws: Draws, ranks: Ranks, grouping: Grouping) -> Iterator[Task]:
        rng = generator_for(draws, f"order of rank {ranks.rank}")
        items = self._own_items(draws, ranks)
        if grouping.shuffle:
            items = _shuffled(items, self._buffer_size, rng)
        if self._ruler is not None:
            yield from (Task(batch, draws) for batch in self._bucketed(items, self._ruler, grouping, rng))
            return
        for batch in groups_of(items, grouping.batch_size or 1):
            if len(batch) == grouping.batch_size or not grouping.drop_last:
                yield Task(batch, draws)

    def _own_items(self, draws: Draws, ranks: Ranks) -> Iterator[Streamed]:
        """Whole shards if they divide evenly among the ranks, else every world_size-th record."""
        self._stream.set_epoch(draws.epoch)
        shards = np.arange(self._stream.shard_count)
        if self._grouping.shuffle:
            shards = generator_for(draws, "shards").permutation(shards)
        by_shard = len(shards) % ranks.world_size == 0
        own = shards[ranks.rank :: ranks.world_size] if by_shard else shards
        items = (item for shard in own.tolist() for item in seeded_scan(self._stream, shard, draws))
        return items if by_shard else islice(items, ranks.rank, None, ranks.world_size)

    def _bucketed(
        self, items: Iterator[Streamed], ruler: Ruler, grouping: Grouping, rng: np.random.Generator
    ) -> Iterator[list[Streamed]]:
        """Buckets within one buffer at a time. What does not fill a batch waits for the next buffer."""
        waiting: list[Streamed] = []
        lengths = np.empty(0, np.int32)
        while True:
            fresh = list(islice(items, self._buffer_size))
            if fresh:
                lengths = np.append(lengths, ruler.lengths(fresh, [item.number for item in fresh]))
            pool = waiting + fresh
            grouping.check_lengths(lengths, lambda position: pool[position].where)  # noqa: B023
            rule = replace(grouping, drop_last=True) if fresh else grouping
            unused = np.ones(len(pool), bool)
            for batch in rule.batches(np.arange(len(pool)), lengths, rng):
                unused[batch] = False
                yield [pool[position] for position in batch]
            if not fresh:
                return
            waiting, lengths = [pool[position] for position in np.flatnonzero(unused)], lengths[unused]


def seeded_scan(stream: Stream, shard: int, draws: Draws) -> Iterator[Streamed]:
    """A user's iterator is seeded alike on all ranks, so that one which shuffles itself still splits cleanly."""
    items = stream.scan(shard)
    for block in count():
        with borrowed_globals() if stream.runs_user_code else nullcontext():
            if stream.runs_user_code:
                seed_globals(draws.for_group("stream", [block]))
            read = list(islice(items, _READ_AT_ONCE))
        if not read and not block and stream.runs_user_code:
            raise DataError("the stream gave no samples. If it is an iterator, it can be read only once.")
        if not read:
            return
        yield from read


def _shuffled(items: Iterator[Streamed], size: int, rng: np.random.Generator) -> Iterator[Streamed]:
    buffer = list(islice(items, size))
    for fresh in groups_of(items, _READ_AT_ONCE):
        for item, place in zip(fresh, rng.integers(size, size=len(fresh)).tolist(), strict=True):
            yield buffer[place]
            buffer[place] = item
    yield from (buffer[place] for place in rng.permutation(len(buffer)))
