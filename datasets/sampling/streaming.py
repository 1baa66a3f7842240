"""The tasks of an epoch, for one rank, on a stream.

The loader's own process reads the raw records and hands them to the workers. That is what makes the batches the
same for any number of workers, and keeps a stream that knows nothing of workers from being repeated.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice

import numpy as np

from mmproc.core.errors import DataError
from mmproc.core.iteration import groups_of
from mmproc.core.rng import SeedContext, preserve_global_rngs
from mmproc.datasets.dataset import DatasetView
from mmproc.datasets.sources.records import Stream, Streamed
from .grouping import Grouping
from .lengths import LengthEstimator
from .ranks import Ranks
from .schedule import Task, fallback_seeding

_READ_CHUNK_SIZE = 32


class StreamSchedule:
    def __init__(self, view: DatasetView, stream: Stream, grouping: Grouping, buffer_size: int) -> None:
        self._view, self._stream, self._grouping, self._buffer_size = view, stream, grouping, buffer_size

    def refresh(self) -> None:
        """A stream has no indices or weights that could change."""

    def tasks(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Task]:
        return self._tasks(seeding, ranks, self._grouping)

    def fallback_tasks(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Task]:
        """The whole stream once more, for steps that would otherwise have no samples."""
        return self._tasks(fallback_seeding(seeding, ranks), Ranks(0, 1), replace(self._grouping, drop_last=False))

    def _tasks(self, seeding: SeedContext, ranks: Ranks, grouping: Grouping) -> Iterator[Task]:
        rng = seeding.numpy_generator(f"order of rank {ranks.rank}")
        items = self._own_items(seeding, ranks)
        if grouping.shuffle:
            items = _shuffled(items, self._buffer_size, rng)
        if grouping.bucket_by:
            estimator = LengthEstimator(self._view.leaves[0], grouping.bucket_by)
            yield from (Task(batch, seeding) for batch in self._bucketed(items, estimator, grouping, rng))
            return
        for batch in groups_of(items, grouping.batch_size or 1):
            if len(batch) == grouping.batch_size or not grouping.drop_last:
                yield Task(batch, seeding)

    def _own_items(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Streamed]:
        """Whole shards if they divide evenly among the ranks, else every world_size-th record."""
        self._stream.set_epoch(seeding.epoch)
        shards = np.arange(self._stream.shard_count)
        if self._grouping.shuffle:
            shards = seeding.numpy_generator("shards").permutation(shards)
        by_shard = len(shards) % ranks.world_size == 0
        own = shards[ranks.rank :: ranks.world_size] if by_shard else shards
        items = (item for shard in own.tolist() for item in seeded_scan(self._stream, shard, seeding))
        return items if by_shard else islice(items, ranks.rank, None, ranks.world_size)

    def _bucketed(
        self, items: Iterator[Streamed], estimator: LengthEstimator, grouping: Grouping, rng: np.random.Generator
    ) -> Iterator[list[Streamed]]:
        """Buckets within one buffer at a time. What does not fill a batch waits for the next buffer."""
        waiting: list[Streamed] = []
        lengths = np.empty(0, np.int32)
        while True:
            fresh = list(islice(items, self._buffer_size))
            if fresh:
                lengths = np.append(lengths, estimator.lengths(fresh))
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


def seeded_scan(stream: Stream, shard: int, seeding: SeedContext) -> Iterator[Streamed]:
    """A user's iterator is seeded alike on all ranks, so that one which shuffles itself still splits cleanly."""
    items = stream.scan(shard)
    for block in count():
        with preserve_global_rngs(seeding.for_group("stream", [block])) if stream.runs_user_code else nullcontext():
            read = list(islice(items, _READ_CHUNK_SIZE))
        if not read and not block and stream.runs_user_code:
            raise DataError("the stream gave no samples. If it is an iterator, it can be read only once.")
        if not read:
            return
        yield from read


def _shuffled(items: Iterator[Streamed], size: int, rng: np.random.Generator) -> Iterator[Streamed]:
    buffer = list(islice(items, size))
    for fresh in groups_of(items, _READ_CHUNK_SIZE):
        for item, place in zip(fresh, rng.integers(size, size=len(fresh)).tolist(), strict=True):
            yield buffer[place]
            buffer[place] = item
    yield from (buffer[place] for place in rng.permutation(len(buffer)))
