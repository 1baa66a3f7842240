"""The tasks of an epoch, for one rank, on a stream.

The loader's own process reads the raw records and hands them to the workers. That is what makes the batches the
same for any number of workers, and keeps a stream that knows nothing of workers from being repeated.
"""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from mmproc.core.background import call_isolated
from mmproc.core.rng import SeedContext
from mmproc.datasets.dataset import DatasetView, short_digest
from mmproc.datasets.sources.records import Stream
from .grouping import Grouping
from .lengths import LengthEstimator, lengths_may_vary
from .mixing import MixedShare
from .ranks import Ranks
from .schedule import Mark, Task, fallback_seeding
from .shares import Share
from .stream_batches import StreamBatches


class StreamSchedule:
    def __init__(
        self, view: DatasetView, stream: Stream, grouping: Grouping, buffer_size: int, is_split: bool = False
    ) -> None:
        """`is_split` says that the stream gives this rank's records alone."""
        self.is_split = is_split
        self._view, self._stream, self.grouping, self._buffer_size = view, stream, grouping, buffer_size
        self._share: Share | MixedShare | None = None
        self.estimated_epoch: int | None = None
        """An epoch that is planned by estimated lengths, as it was for a state of format 1."""
        self.mark: Mark | None = None
        """This rank's place in a saved state, from which reading can go on."""
        self.rest: tuple[int, str] | None = None
        """The number of a pass that other ranks have begun, and as JSON, what they have left of it."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_share": None}

    def refresh(self) -> None:
        """Take in what a user has changed since the last epoch."""
        self._view.refresh()

    def order_digest(self, seeding: SeedContext, ranks: Ranks) -> str | None:
        """Equal on ranks that split the same order of records, once reading has begun. None if each has its own."""
        start = self._share.start if self._share else ""
        return None if self.is_split else short_digest((seeding if self.grouping.shuffle else None, start))

    def tasks(self, seeding: SeedContext, ranks: Ranks, skip: int = 0) -> Iterator[Task]:
        """The tasks of a pass, after the first `skip`."""
        batches = self._near(seeding, ranks, skip, self.mark)
        self._share, limits = batches.share, self._limits(seeding, self.grouping)
        # A user's iterable cannot be entered in the middle.
        for batch in batches.batches(saves=not self._stream.runs_user_code):
            if batches.done > skip:
                yield Task(batch, seeding, limits=limits, mark=Mark(seeding.epoch, batches.done, batches.checkpoint))

    def fallback_tasks(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Task]:
        """The whole stream once more, for steps that would otherwise have no samples."""
        grouping, other = replace(self.grouping, drop_last=False), fallback_seeding(seeding, ranks)
        # A remote stream starts with this rank's own share, so that it need not fetch another's.
        for order, share in [(seeding, ranks)] * self._stream.is_remote + [(other, Ranks(0, 1))]:
            batches = self._batches(order, share, grouping, other).batches(saves=False)
            yield from (Task(batch, other, limits=self._limits(other, grouping)) for batch in batches)

    def with_grouping(self, grouping: Grouping) -> "StreamSchedule":
        """The schedule of a run that made other batches."""
        other = copy(self)
        other.grouping = grouping
        return other

    def what_is_left(self, seeding: SeedContext, places: Sequence[tuple[int, Mark | None] | None]) -> str:
        """A `rest` of a pass. `places` has each rank's tasks done and its mark, or None if it has finished the pass."""
        shares: list[Any] = []
        held = []
        for rank, place in enumerate(places):
            if place is not None:
                batches = self._near(seeding, Ranks(rank, len(places)), *place)
                deque(islice(batches.batches(saves=False), place[0] - batches.done), maxlen=0)
                shares.append(batches.share)
                held += batches.held
        return json.dumps(type(shares[0]).rest(shares, held, None not in places), separators=(",", ":"))

    def _near(self, seeding: SeedContext, ranks: Ranks, done: int, mark: Mark | None) -> StreamBatches:
        """The batches of a pass, from the mark's checkpoint on if that lies before `done` batches."""
        rest = json.loads(self.rest[1]) if self.rest and self.rest[0] == seeding.epoch else None
        batches = self._batches(seeding, ranks, self.grouping, seeding, rest)
        if mark and mark.checkpoint and mark.number == seeding.epoch and mark.checkpoint[0] <= done:
            batches.restore(mark.checkpoint)
        return batches

    def _batches(
        self, order: SeedContext, ranks: Ranks, grouping: Grouping, seeding: SeedContext, rest: Any = None
    ) -> StreamBatches:
        """`order` seeds the order of the shards, and `seeding` all else."""
        split = Ranks(0, 1) if self.is_split else ranks
        share: Share | MixedShare
        if self._view.children:
            share = MixedShare(self._view, order, split, grouping.shuffle, rest)
        else:
            share = Share(self._stream, order, split, grouping.shuffle, rest)
        is_exact = self._limits(seeding, grouping) is not None
        estimator = LengthEstimator(self._view, grouping, is_exact)
        measure = partial(estimator.lengths, seeding=seeding if is_exact else self._view.seeding())
        if any(leaf.needs_seeding for leaf in self._view.leaves):
            measure = partial(call_isolated, measure)
        rng = seeding.numpy_generator(f"order of rank {ranks.rank}")
        return StreamBatches(share, grouping, self._buffer_size, rng, measure, evens_out=rest is not None)

    def _limits(self, seeding: SeedContext, grouping: Grouping) -> Grouping | None:
        is_exact = grouping.has_limits and seeding.epoch != self.estimated_epoch and lengths_may_vary(self._view)
        return grouping if is_exact else None
