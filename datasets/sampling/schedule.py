"""The tasks of an epoch on indexed data: which samples it has, in which order, and on which rank."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from mmproc.core.errors import ConfigError
from mmproc.core.rng import SeedContext
from mmproc.datasets.dataset import REPEAT, DatasetView, short_digest, tag_repeats
from .grouping import Batches, Grouping, require_count
from .lengths import Lengths, MapChunks, lengths_may_vary
from .ranks import Ranks
from .samplers import UserSampler


class Mark(NamedTuple):
    """A rank's place in a stream: in the pass with this `number`, it has `done` so many tasks."""

    number: int
    done: int
    checkpoint: tuple[int, str] | None
    """The latest place before it from which reading can go on."""
    step: int = 0
    """The steps of the epoch that it had taken there."""


class Handover(NamedTuple):
    """Another number of ranks has begun this `epoch`, and these go on from this `step` with what those have left."""

    epoch: int
    step: int
    rest: Any
    """A `StreamSchedule.rest`, or else each earlier run's `batch_size`, `max_tokens` and steps by rank."""


class Task(NamedTuple):
    """The work for one batch."""

    samples: list[Any]
    """Indices, or the records of a stream."""
    seeding: SeedContext
    is_filler: bool = False
    """It only keeps this rank in step with the others, and none of its samples count."""
    limits: Grouping | None = None
    """What its samples' lengths must keep, if they could turn out otherwise than they were measured."""
    mark: Mark | None = None
    """The place in a stream after it."""


SKIPPED = Task([], SeedContext())
"""Stands for a task that was done before a run was resumed."""


class IndexSchedule:
    """Plans epochs. It knows nothing of workers, so the batches cannot depend on them."""

    def __init__(
        self,
        view: DatasetView,
        grouping: Grouping,
        num_samples: int | None = None,
        weights: Any = None,
        sampler: UserSampler | None = None,
        map_chunks: MapChunks = map,
    ) -> None:
        if sampler and (num_samples or weights is not None):
            raise ConfigError("a sampler of your own cannot go with `num_samples`, `weights` or another sampler")
        if sampler and sampler.gives_batches and grouping.bucket_by:
            raise ConfigError(
                "cannot go with `batch_sampler`, which makes the batches itself",
                "pack" if grouping.pack else "bucket_by",
            )
        self._view, self.grouping, self._sampler = view, grouping, sampler
        self._num_samples, self._weights, self._map_chunks = num_samples, weights, map_chunks
        self._layout: Any = ...
        self._weights_digest: str | None = None
        self._lengths: Lengths | None = None
        self._sampler_state: Any = None
        self.estimated_epoch: int | None = None
        """An epoch that is planned by estimated lengths alone, as it was for a state of format 1."""
        self.handover: Handover | None = None
        self._plan: tuple[Any, Batches] | None = None
        self._digest: tuple[Batches | None, str] = None, ""
        self.refresh()

    def refresh(self) -> Any:
        """Take in what a user has changed since the last epoch. Returns the view's summary."""
        layout = self._view.refresh()
        self._selection = Selection(self._view, self.grouping.shuffle, self._num_samples, self._weights)
        weights = short_digest(self._selection.weights)
        if layout != self._layout and self.grouping.bucket_by:
            self._lengths = Lengths(self._view, self.grouping, self._map_chunks)
        if self._sampler and self._sampler.state() != self._sampler_state:
            self._plan = None
        if (layout, weights) != (self._layout, self._weights_digest):
            self._layout, self._weights_digest, self._plan = layout, weights, None
        return layout

    def plan(self, seeding: SeedContext, ranks: Ranks) -> Batches:
        handover = self.handover if self.handover and self.handover.epoch == seeding.epoch else None
        key = seeding, ranks, self.estimated_epoch, handover
        if self._plan is None or self._plan[0] != key:
            self._plan, self._digest = None, (None, "")  # This frees the old plan before the new one is made.
            is_split = self._is_split(seeding, ranks)
            batches = self._rest(seeding, handover) if handover else self._all_batches(seeding, self.grouping)
            batches = batches if is_split else batches.for_rank(*ranks, self.grouping.drop_last)
            self._plan = key, batches.after_empty(handover.step) if handover else batches
            self._sampler_state = self._sampler and self._sampler.state()
        return self._plan[1]

    def order_digest(self, seeding: SeedContext, ranks: Ranks) -> str | None:
        """The same on all ranks, or None if each has its own order. A trainer may ask at every step, so it is kept."""
        if self._is_split(seeding, ranks):
            return None
        if (plan := self.plan(seeding, ranks)) is not self._digest[0]:
            self._digest = plan, xxh3_64_hexdigest(np.ascontiguousarray(plan.order).data)
        return self._digest[1]

    def tasks(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Task]:
        limits = self._limits(seeding)
        return (Task(indices, seeding, limits=limits) for indices in self.plan(seeding, ranks))

    def fallback_tasks(self, seeding: SeedContext, ranks: Ranks) -> Iterator[Task]:
        """All the samples once more, in another order, for steps that would otherwise have none."""
        seeding = fallback_seeding(seeding, ranks)
        batches = self._all_batches(seeding, replace(self.grouping, drop_last=False))
        order = seeding.numpy_generator("spares").permutation(len(batches))
        limits = self._limits(seeding)
        return (Task(indices, seeding, limits=limits) for indices in batches.pick(order))

    @property
    def depends_on_draws(self) -> bool:
        """Whether the batches keep their limits only under the seeds that they were planned with."""
        return self._lengths is not None and self._lengths.have_varied

    def _limits(self, seeding: SeedContext) -> Grouping | None:
        is_exact = self.grouping.has_limits and seeding.epoch != self.estimated_epoch
        return self.grouping if is_exact and lengths_may_vary(self._view) else None

    def _is_split(self, seeding: SeedContext, ranks: Ranks) -> bool:
        return self._sampler is not None and self._sampler.is_split(seeding.seed, len(self._view), ranks)

    def _all_batches(self, seeding: SeedContext, grouping: Grouping) -> Batches:
        if self._sampler and self._sampler.gives_batches:
            return self._sampler.batches(seeding, len(self._view))
        rng = seeding.numpy_generator("order")
        order = self._sampler.batches(seeding, len(self._view)).order if self._sampler else self._selection.order(rng)
        return self._grouped(order, seeding, grouping, rng)

    def _rest(self, seeding: SeedContext, handover: Handover) -> Batches:
        """The batches that the earlier ranks have not taken. They are formed anew if their size has changed."""
        groupings = [replace(self.grouping, batch_size=size, max_tokens=budget) for size, budget, _ in handover.rest]
        batches = self._all_batches(seeding, groupings[0])
        for (*_, done), old, new in zip(handover.rest, groupings, [*groupings[1:], self.grouping], strict=True):
            batches = batches.not_taken(done, old.drop_last)
            if new != old:
                order = np.array([index for batch in batches for index in batch], np.int64)
                batches = self._grouped(order, seeding, new, seeding.numpy_generator("order of the rest"))
        return batches

    def _grouped(
        self, order: np.ndarray, seeding: SeedContext, grouping: Grouping, rng: np.random.Generator
    ) -> Batches:
        if self._lengths is None:
            return grouping.batches(order, None, rng)
        lengths = self._lengths.of(order, seeding) if self._limits(seeding) else self._lengths.estimates[order % REPEAT]
        return grouping.batches(order, lengths, rng)


def fallback_seeding(seeding: SeedContext, ranks: Ranks) -> SeedContext:
    # Seeds are hashes of such names, so rewording one would change users' batches.
    return seeding.branch(f"spares of rank {ranks.rank}")


class Selection:
    def __init__(self, view: DatasetView, shuffle: bool, num_samples: int | None, weights: Any) -> None:
        require_count("num_samples", num_samples, 1)
        self._size = len(view)
        self._shuffle = shuffle
        self.count = num_samples or self._size
        self._view = view
        self.weights = None if weights is None else np.asarray(weights, np.float64)
        if self.weights is not None:
            if self._view.weights:
                raise ConfigError("cannot go with a Mix, which has weights of its own", "weights")
            if self.weights.shape != (self._size,) or not (self.weights.min() >= 0 and 0 < self.weights.sum() < np.inf):
                raise ConfigError(
                    f"must be a number of 0 or more for each of the {self._size} samples, not all 0", "weights"
                )

    def order(self, rng: np.random.Generator) -> np.ndarray:
        if self.weights is not None:
            return tag_repeats(rng.choice(self._size, self.count, p=self.weights / self.weights.sum()))
        if self._view.weights and self._view.dataset.until != "once":
            # A Mix's weights add up to 1, unless a user has set others since it was made.
            bounds = np.cumsum([0, *self._view.weights]) / round(sum(self._view.weights), 12)
            shares = np.diff(np.rint(bounds * self.count).astype(int))
            starts = list(accumulate(map(len, self._view.children), initial=0))
            parts = [starts[i] + _rounds(starts[i + 1] - starts[i], share, rng) for i, share in enumerate(shares)]
            return rng.permutation(np.concatenate(parts))
        if self.count == self._size and not self._shuffle:
            return np.arange(self._size)
        chosen = _rounds(self._size, self.count, rng)
        return chosen if self._shuffle else np.sort(chosen)


def _rounds(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of `size` samples at random, with none repeated before all have come."""
    if count and not size:
        raise ConfigError("cannot draw samples from an empty dataset")
    if count <= size:
        return rng.permutation(size)[:count]
    return np.concatenate([rng.permutation(size) + REPEAT * turn for turn in range(-(-count // size))])[:count]
