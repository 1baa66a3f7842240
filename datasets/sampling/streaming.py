"""The tasks of an epoch, for one rank, on a stream.

The loader's own process reads the raw records and hands them to the workers. That is what makes the batches the
same for any number of workers, and keeps a stream that knows nothing of workers from being repeated.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice

import numpy as np

from mmproc.core.background import call_isolated, in_background
from mmproc.core.errors import DataError
from mmproc.core.iteration import groups_of
from mmproc.core.rng import SeedContext, preserve_rngs
from mmproc.datasets.dataset import DatasetView, short_digest
from mmproc.datasets.sources.objects import as_record, exact_parts, plain_digest
from mmproc.datasets.sources.records import Stream, Streamed
from .grouping import Grouping
from .lengths import LengthEstimator, lengths_may_vary
from .ranks import Ranks, in_process_group
from .schedule import Task, fallback_seeding

_READ_CHUNK_SIZE = 32


class StreamSchedule:
    def __init__(
        self, view: DatasetView, stream: Stream, grouping: Grouping, buffer_size: int, is_split: bool = False
    ) -> None:
        """`is_split` says that the stream gives this rank's records alone."""
        self._is_split, self._start = is_split, ""
        self._view, self._stream, self.grouping, self._buffer_size = view, stream, grouping, buffer_size
        self.estimated_epoch: int | None = None
        """An epoch that is planned by estimated lengths, as it was for a state of format 1."""

    def refresh(self) -> None:
        """Take in what a user has changed since the last epoch."""
        self._view.refresh()

    def order_digest(self, seeding: SeedContext, ranks: Ranks) -> str | None:
        """Equal on ranks that split the same order of records, once reading has begun. None if each has its own."""
        return None if self._is_split else short_digest((seeding if self.grouping.shuffle else None, self._start))

    def tasks(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Task]:
        return self._tasks(seeding, ranks, self.grouping)

    def fallback_tasks(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Task]:
        """The whole stream once more, for steps that would otherwise have no samples."""
        return self._tasks(fallback_seeding(seeding, ranks), Ranks(0, 1), replace(self.grouping, drop_last=False))

    def _tasks(self, seeding: SeedContext, ranks: Ranks, grouping: Grouping) -> Iterator[Task]:
        rng = seeding.numpy_generator(f"order of rank {ranks.rank}")
        items = self._own_items(seeding, ranks)
        if grouping.shuffle:
            items = _shuffled(items, self._buffer_size, rng)
        if grouping.bucket_by:
            is_exact = grouping.has_limits and seeding.epoch != self.estimated_epoch and lengths_may_vary(self._view)
            estimator = LengthEstimator(self._view, grouping, is_exact)
            measure = partial(estimator.lengths, seeding=seeding if is_exact else self._view.seeding())
            if self._view.leaves[0].needs_seeding:
                measure = partial(call_isolated, measure)
            for batch in self._bucketed(items, measure, grouping, rng):
                yield Task(batch, seeding, limits=grouping if is_exact else None)
            return
        for batch in groups_of(items, grouping.batch_size or 1):
            if len(batch) == grouping.batch_size or not grouping.drop_last:
                yield Task(batch, seeding)

    def _own_items(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Streamed]:
        """Whole shards if they divide evenly among the ranks, else every world_size-th record."""
        self._stream.set_epoch(seeding.epoch)
        shards = np.arange(self._stream.shard_count)
        if self.grouping.shuffle:
            shards = seeding.numpy_generator("shards").permutation(shards)
        if self._is_split:
            ranks = Ranks(0, 1)
        by_shard = len(shards) % ranks.world_size == 0
        own = shards[ranks.rank :: ranks.world_size] if by_shard else shards
        items: Iterator[Streamed] = (
            item for shard in own.tolist() for item in seeded_scan(self._stream, shard, seeding)
        )
        if self._stream.runs_user_code and not by_shard:
            first = list(islice(items, _READ_CHUNK_SIZE))
            self._start = plain_digest(exact_parts(as_record(item.raw)) for item in first)
            items = chain(first, items)
        return items if by_shard else islice(items, ranks.rank, None, ranks.world_size)

    def _bucketed(
        self,
        items: Iterator[Streamed],
        measure: Callable[..., np.ndarray],
        grouping: Grouping,
        rng: np.random.Generator,
    ) -> Iterator[list[Streamed]]:
        """Buckets within one buffer at a time. What does not fill a batch waits for the next buffer."""
        waiting: list[Streamed] = []
        lengths = np.empty(0, np.int32)
        while True:
            fresh = list(islice(items, self._buffer_size))
            if fresh:
                lengths = np.append(lengths, measure(fresh))
            pool = waiting + fresh
            grouping.check_lengths(lengths, lambda position: pool[position].where)  # noqa: B023
            rule = replace(grouping, drop_last=not grouping.pack) if fresh else grouping
            unused = np.ones(len(pool), bool)
            batches = rule.batches(np.arange(len(pool)), lengths, rng)
            for batch in batches.pick(slice(-1)) if fresh and grouping.pack else batches:
                unused[batch] = False
                yield [pool[position] for position in batch]
            if not fresh:
                return
            waiting, lengths = [pool[position] for position in np.flatnonzero(unused)], lengths[unused]


def seeded_scan(stream: Stream, shard: int, seeding: SeedContext) -> Iterator[Streamed]:
    """A user's iterator is seeded alike on all ranks, so that one which shuffles itself still splits cleanly.

    A lone rank's background thread leaves the generators to the trainer. The iterator cannot move to another process,
    where it would lose its state.
    """
    items = stream.scan(shard)
    for block in count():
        is_seeded = stream.runs_user_code and (in_process_group() or not in_background())
        with preserve_rngs(seeding.for_group("stream", [block])) if is_seeded else nullcontext():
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
