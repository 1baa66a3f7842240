"""The tasks of an epoch, for one rank, on indexed data."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from xxhash import xxh3_64_hexdigest

from ...core.errors import ConfigError
from ...core.randomness import Draws, borrowed_globals, seed_globals
from ..ranks import group_size, in_process_group
from ..reading import REPEAT
from .fetching import is_built_in_reader
from .lengths import measure
from .sampling import Batches, Grouping, Selection, generator_for, require_count, told_apart


class Task(NamedTuple):
    samples: list[Any]
    """Indices, or the records of a stream."""
    draws: Draws
    is_filler: bool = False
    """It only keeps this rank in step, and none of its samples count."""


class Ranks(NamedTuple):
    rank: int
    world_size: int

    @classmethod
    def given(cls, rank: int | None, world_size: int | None) -> "Ranks":
        """What is not given comes from `torch.distributed`."""
        require_count("rank", rank, 0)
        require_count("world_size", world_size, 1)
        if world_size is None:
            world_size = group_size()
        if rank is None and world_size > 1 and not in_process_group():
            raise ConfigError("is needed with `world_size`, since torch.distributed is not initialised", "rank")
        if rank is None:
            rank = torch.distributed.get_rank() if world_size > 1 else 0
        if rank >= world_size:
            raise ConfigError(f"must be below world_size ({world_size}), got {rank}", "rank")
        return cls(int(rank), int(world_size))


class IndexSchedule:
    def __init__(
        self,
        dataset: Any,
        grouping: Grouping,
        ranks: Ranks,
        *,
        num_samples: int | None = None,
        weights: Any = None,
        sampler: Any = None,
        batch_sampler: Any = None,
    ) -> None:
        self._dataset, self._grouping, self._ranks = dataset, grouping, ranks
        self._sampler, self._batch_sampler = sampler, batch_sampler
        self.selection = Selection(dataset, grouping.shuffle, num_samples, weights)
        self._last: tuple[Draws, Batches] | None = None
        self._digest: tuple[Draws | None, str] = None, ""
        own = sampler if batch_sampler is None else batch_sampler
        if own is not None and (
            num_samples or weights is not None or (sampler is not None and batch_sampler is not None)
        ):
            raise ConfigError("a sampler of your own cannot go with `num_samples`, `weights` or another sampler")
        if batch_sampler is not None and grouping.bucket_by:
            raise ConfigError("cannot go with `batch_sampler`, which makes the batches itself", "bucket_by")
        inner = getattr(own, "sampler", own)
        self.splits_itself = hasattr(inner, "num_replicas") or hasattr(own, "ranks")

    @cached_property
    def lengths(self) -> np.ndarray | None:
        if self._grouping.bucket_by is None:
            return None
        lengths = measure(self._dataset, self._grouping.bucket_by)
        self._grouping.check_lengths(lengths, self._describe)
        return lengths

    def split_among(self, ranks: Ranks) -> None:
        self._ranks, self._last = ranks, None

    def _describe(self, index: int) -> str:
        return self._dataset.reader.describe(index) if is_built_in_reader(self._dataset) else f"sample {index}"

    def plan(self, draws: Draws) -> Batches:
        if self._last is None or self._last[0] != draws:
            self._last = None  # Frees the old plan before the new one is made.
            batches = self._all_batches(draws, self._grouping)
            if not self.splits_itself:
                batches = batches.for_rank(*self._ranks, self._grouping.drop_last)
            self._last = draws, batches
        return self._last[1]

    def order_digest(self, draws: Draws) -> str:
        """Alike on all ranks. Hashed once an epoch, since a trainer may ask for the state at every step."""
        if self._digest[0] != draws:
            self._digest = draws, xxh3_64_hexdigest(np.ascontiguousarray(self.plan(draws).order).data)
        return self._digest[1]

    def steps(self, draws: Draws) -> int:
        return len(self.plan(draws))

    def tasks(self, draws: Draws) -> Iterator[Task]:
        return (Task(indices, draws) for indices in self.plan(draws))

    def spares(self, draws: Draws) -> Iterator[Task]:
        """All the samples once more, in another order: for a step that would otherwise have none."""
        draws = draws.branch(f"spares of rank {self._ranks.rank}")
        batches = self._all_batches(draws, replace(self._grouping, drop_last=False))
        return (
            Task(indices, draws) for indices in batches.pick(generator_for(draws, "spares").permutation(len(batches)))
        )

    def _all_batches(self, draws: Draws, grouping: Grouping) -> Batches:
        if self._batch_sampler is not None:
            batches = Batches.of(self._from_user(self._batch_sampler, draws))
            return replace(batches, order=self._checked(batches.order))
        rng = generator_for(draws, "order")
        if self._sampler is None:
            order = self.selection.order(rng)
        else:
            order = self._checked(np.array(self._from_user(self._sampler, draws), np.int64))
        return grouping.batches(order, None if self.lengths is None else self.lengths[order % REPEAT], rng)

    def _from_user(self, sampler: Any, draws: Draws) -> list[Any]:
        """Seeded, so that every rank and a resumed run get the same order from it."""
        replaced: dict[Any, torch.Generator] = {}
        parts: tuple[Any, Any] = sampler, getattr(sampler, "sampler", None)
        for part in parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(draws.epoch)
            if isinstance(own := getattr(part, "generator", None), torch.Generator):
                replaced[part] = own
                part.generator = torch.Generator().manual_seed(draws.for_group("sampler", [own.initial_seed()]))
        try:
            with borrowed_globals():
                seed_globals(draws.for_group("sampler"))
                return list(sampler)
        finally:
            for part, own in replaced.items():
                part.generator = own

    def _checked(self, indices: np.ndarray) -> np.ndarray:
        size = len(self._dataset)
        if len(indices) and not -size <= indices.min() <= indices.max() < size:
            raise ConfigError(
                f"gave indices from {indices.min()} to {indices.max()}, but the dataset has {size}", "sampler"
            )
        return told_apart(indices % max(size, 1))


class BatchSampler:
    """The loader's sampling for a plain DataLoader's `batch_sampler`. It moves to the next epoch by itself."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        bucket_by: str | None = None,
        bucket_edges: Any = None,
        max_tokens: int | None = None,
        num_samples: int | None = None,
        weights: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        grouping = Grouping.given(batch_size, shuffle, drop_last, bucket_by, bucket_edges, max_tokens)
        self.ranks = Ranks.given(rank, world_size)
        self._awaits_group = rank is None and world_size is None and self.ranks.world_size == 1
        self._schedule = IndexSchedule(dataset, grouping, self.ranks, num_samples=num_samples, weights=weights)
        self._draws = Draws(seed)
        # Accelerate reads these. It would lose a short batch in the middle of an epoch if it were told a size.
        self.batch_size, self.drop_last = None if bucket_by else grouping.batch_size, drop_last

    def set_epoch(self, epoch: int) -> None:
        self._draws = self._draws._replace(epoch=epoch)

    def __len__(self) -> int:
        return len(self._plan())

    def _plan(self) -> Batches:
        if self._awaits_group and group_size() > 1:
            self.ranks, self._awaits_group = Ranks.given(None, None), False
            self._schedule.split_among(self.ranks)
        return self._schedule.plan(self._draws)

    def __iter__(self) -> Iterator[list[int]]:
        batches = self._plan()
        # Accelerate's wrapper tells a sampler nothing, so only the call stack shows it.
        caller: Any = inspect.currentframe()
        if self.ranks.world_size > 1 and caller.f_back.f_code.co_qualname.startswith("BatchSamplerShard."):
            raise ConfigError(
                "this BatchSampler splits the data among the ranks, and Accelerate would split each share again. Give "
                "it world_size=1, or prepare the result of build_loader with mmproc.frameworks.accelerate.Accelerator."
            )
        self.set_epoch(self._draws.epoch + 1)
        for batch in batches:
            yield [index % REPEAT for index in batch]
