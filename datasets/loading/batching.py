"""A worker's job: one task to one finished batch."""

from collections.abc import Callable, Collection, Iterable
from copy import copy
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ...core.batch_stage import run_on_batch
from ...core.chunk import Chunk
from ...core.collation import Collation
from ...core.errors import ConfigError, DataError
from ...core.randomness import Draws
from ...core.sample import SampleList, label_batch
from ...core.stage import Stage
from ...core.stats import Stats
from ...core.structured.splitting import emptied
from ...core.structured.tree import is_record, record_parts
from ..declarations import rules_of
from ..members import members_of
from ..sources.objects import as_record
from .fetching import WHOLE, chunk_of, fetch, innermost, is_wholly_built_in, thread_hazard
from .lengths import fit_padding, paddings_of
from .schedule import Task


class Loaded(NamedTuple):
    batch: Any
    """None if every sample was dropped."""
    stats: Stats


ShowProgress = Callable[[Iterable[Loaded], int | None], Iterable[Loaded]]
"""Passes results on. It also gets their number, if that is known."""


class Finisher:
    """Collates a chunk and runs the batch processors."""

    def __init__(
        self,
        dataset: Any,
        extra_stages: list[Stage],
        cut_padding: bool,
        masked: bool = False,
        pad_to: int | None = None,
    ) -> None:
        """`masked` adds the field `valid`. `pad_to` fills short batches with repeats that it marks as false."""
        parts = list(innermost(dataset))
        members = members_of(parts[0])
        specs = [each.batch_specs if (each := members_of(part)) else {} for part in parts]
        if any(other != specs[0] for other in specs):
            raise ConfigError("must be the same in datasets that are loaded together", "batch_processors")
        self.stages = (members.batch_stages(parts[0]) if members else []) + extra_stages
        names = dict.fromkeys(getattr(part, "dataset_name", type(part).__name__) for part in parts)
        self._label = "+".join(names), getattr(parts[0], "dataset_type", "")
        self._paddings = paddings_of(dataset) if cut_padding else []
        self._has_users_fields = cut_padding and not all(map(is_wholly_built_in, parts))
        self._rules = rules_of(innermost(dataset))
        self._masked, self._pad_to = masked or pad_to is not None, pad_to

    def __call__(self, chunk: Chunk, is_filler: bool = False, seeded: bool = True) -> Any:
        """Unless it is `seeded`, the chunk has no draws for random fields, and they use torch's generator."""
        began = perf_counter()
        real = 0 if is_filler else len(chunk)
        size = self._pad_to or (1 if is_filler else len(chunk))
        if size != len(chunk):
            chunk = chunk.take(position % len(chunk) for position in range(size))
        fit_padding(chunk, self._paddings, self._has_users_fields)
        batch = self._collate(chunk, chunk.draws if seeded else None)
        valid = torch.arange(size, device="cpu") < real if self._masked else None
        if isinstance(batch, SampleList):
            label_batch(batch, *self._label)
            if valid is not None and "valid" in batch:
                raise DataError("the loader needs the name `valid` for its mask. Give the samples' field another.")
            if valid is not None:
                batch["valid"] = valid
        chunk.stats.seconds["collating"] += perf_counter() - began
        for stage in self.stages:
            batch = run_on_batch(stage, batch, chunk)
        return batch if valid is None or isinstance(batch, SampleList) else self._marked(batch, valid)

    def narrowed(self, fields: Collection[str], with_stages: bool) -> "Finisher":
        """For samples that have only these fields."""
        narrow = copy(self)
        narrow.stages = self.stages if with_stages else []
        narrow._rules = {
            path: rule for path, rule in self._rules.items() if path.partition(".")[0] in fields or path in fields
        }
        return narrow

    def _collate(self, chunk: Chunk, draws: Draws | None) -> Any:
        collation = Collation(
            SampleList.wrapping,
            lambda position: chunk.describe(chunk.indices[position]),
            self._rules,
            draws,
            chunk.indices,
        )
        if WHOLE not in chunk.columns:
            return collation.columns(chunk.columns, chunk.patchy)
        batch = collation.samples(list(chunk.columns[WHOLE]))
        if not self.stages:
            return batch
        return SampleList.wrapping(record_parts(batch) if is_record(batch) else as_record(batch))

    def _marked(self, batch: Any, valid: torch.Tensor) -> Any:
        """A tuple has no place for a name. Padded, it gets the mask as its last part; a filler gets no rows."""
        parts = batch if isinstance(batch, tuple) else (batch,)
        if any(part is valid for part in parts):
            return batch
        if self._pad_to:
            return (*parts, valid)
        return batch if valid.any() else emptied(batch)


class BatchMaker:
    def __init__(self, dataset: Any, finisher: Finisher) -> None:
        self._dataset, self._finisher = dataset, finisher

    def __call__(self, task: Task) -> Loaded:
        stats = Stats(read=len(task.samples))
        if not task.samples:
            return Loaded(None, stats)
        chunk = fetch(self._dataset, task.samples, task.draws, stats)
        stats.kept = len(chunk)
        return Loaded(self._finisher(chunk, task.is_filler) if chunk.indices else None, stats)

    def thread_hazard(self) -> str | None:
        unsafe = [stage.name for stage in self._finisher.stages if not stage.thread_safe]
        return thread_hazard(self._dataset) or (f"{unsafe[0]!r} is not known to be safe in threads" if unsafe else None)


class Collator:
    """A plain DataLoader's `collate_fn` that follows the dataset's `collate:` block and runs its batch processors.

    With `cut_padding`, padded fields are cut to the batch's longest sample.
    """

    def __init__(self, dataset: Any, *, cut_padding: bool = False) -> None:
        self._finisher = Finisher(dataset, [], cut_padding)

    def __call__(self, samples: Iterable[Any]) -> Any:
        samples = list(samples)
        # It cannot know the epoch or the samples, so it draws as a direct call does: from the caller's generator.
        draws = Draws.from_torch() if self._finisher.stages else Draws()
        chunk = chunk_of(list(range(len(samples))), samples, draws, Stats())
        return self._finisher(chunk, seeded=False) if chunk.indices else SampleList()
