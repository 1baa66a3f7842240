"""Measuring the unpadded lengths of samples, for buckets."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from mmproc.core.background import call_isolated
from mmproc.core.chunk import Chunk, entries
from mmproc.core.deferred import Deferred, has_deferred
from mmproc.core.errors import ConfigError, suggest
from mmproc.core.pipeline import DeferredStage, Observer, Stage, opens_files
from mmproc.core.processor import Padding, trait
from mmproc.core.rng import SeedContext
from mmproc.core.stats import Stats
from mmproc.core.text import length_of
from mmproc.datasets.dataset import REPEAT, DatasetView, with_named_parts
from mmproc.datasets.sources.records import number_of
from .grouping import Grouping

DROPPED = -1
"""The length of a sample that a filter dropped while it was measured."""

MapChunks = Callable[[Callable[[list[int]], np.ndarray], Iterable[list[int]]], Iterable[np.ndarray]]
"""Like `map`. It may use several processes."""

_TRIAL_SAMPLES = 512
_TEXT_CHUNK_SIZE, _IMAGE_CHUNK_SIZE, _OWN_CHUNK_SIZE = 1024, 128, 32


class Lengths:
    """The length of the field `grouping.bucket_by` in each sample of indexed data."""

    def __init__(self, view: DatasetView, grouping: Grouping, map_chunks: MapChunks = map) -> None:
        self._view, self._grouping = view, grouping
        self._map_chunks = map_chunks
        self.estimates = view.per_sample(
            lambda leaf: call_isolated(LengthEstimator(leaf, grouping).all_lengths, map_chunks)
        )
        """Without built-in noise, and with the first epoch's seeds. They serve wherever they keep the limits."""
        self.have_varied = False
        """Whether the estimates have ever failed to serve."""
        grouping.check_lengths(self.estimates, view.describe)

    def of(self, order: np.ndarray, seeding: SeedContext) -> np.ndarray:
        """The lengths of the samples in `order`. They are measured for this epoch if a trial shows the need."""
        estimates = self.estimates[order % REPEAT]
        spread = np.arange(0, len(order), len(order) // _TRIAL_SAMPLES + 1)
        trial = np.union1d(spread, np.argsort(estimates)[-_TRIAL_SAMPLES // 8 :])
        # Not with the epoch's own seeds, since in the first epoch those would only repeat the estimates.
        real = call_isolated(self._measured, order[trial], seeding.branch("trial"))
        if self._grouping.can_stand_for(estimates[trial][real != DROPPED], real[real != DROPPED]):
            return estimates
        self.have_varied = True
        real = call_isolated(self._measured, order, seeding)
        self._grouping.check_lengths(real, lambda position: self._view.describe(int(order[position])))
        return real

    def _measured(self, samples: np.ndarray, seeding: SeedContext) -> np.ndarray:
        return LengthEstimator(self._view, self._grouping, is_exact=True).in_chunks(samples, seeding, self._map_chunks)


def lengths_may_vary(view: DatasetView) -> bool:
    """Whether a sample may come out otherwise in another epoch."""
    stages = [stage for leaf in view.leaves for stage in leaf.stages]
    in_memory = any(leaf.source is None or leaf.source.origin is not None for leaf in view.leaves)
    # A chain's random numbers change no length, unless a later stage counts or buckets by the picture's size.
    is_sized = any(stage.batch_layout for stage in stages)
    return in_memory or any(
        stage.runs_user_code or not (stage.deterministic or (stage.takes_files and not is_sized)) for stage in stages
    )


class LengthEstimator(Observer):
    """Runs as little of a pipeline as it takes to learn the length of one field.

    A stage that asks for a picture gets the real one. Built-in stages on files run only if their result is read.
    Unless it `is_exact`, built-in noise is left out.
    """

    def __init__(self, view: DatasetView, grouping: Grouping, is_exact: bool = False) -> None:
        self._view, self._field, self._paddings = view, str(grouping.bucket_by), view.paddings
        self._option = "pack" if grouping.pack else "bucket_by"
        self._substitutes: dict[Stage, Stage] = {}
        self._later: dict[Stage, list[Stage]] = {}
        self._image_keys = [key for leaf in view.leaves if leaf.fields for key in leaf.fields.image_keys]
        self._is_users = any(leaf.source is None for leaf in view.leaves)
        for stages in (leaf.stages for leaf in view.leaves):
            after_random_stage = False
            for position, stage in enumerate(stages):
                self._later[stage] = stages[position + 1 :]
                if not is_exact and (substitute := trait(stage.processor, "stage_for_lengths")):
                    self._substitutes[stage] = substitute(stage, after_random_stage)
                after_random_stage |= not (stage.deterministic or stage.takes_files)

    def start(self, chunk: Chunk) -> None:
        for key, column in chunk.columns.items():
            if has_deferred(column):
                if key == self._field and key in self._image_keys:
                    raise ConfigError(
                        "cannot be an image, which has no length. Name a field that holds one.", "bucket_by"
                    )
                chunk.columns[key] = [value.for_lengths() if isinstance(value, Deferred) else value for value in column]

    def before(self, stage: Stage, chunk: Chunk) -> Stage:
        if stage not in self._substitutes and opens_files(stage, chunk) and not self._may_drop_an_input(stage):
            self._substitutes[stage] = DeferredStage(stage)
        return self._substitutes.get(stage, stage)

    def _may_drop_an_input(self, stage: Stage) -> bool:
        """A user's step in a chain may drop the sample, and a later reader of its result would then find none."""
        later, targets = self._later[stage], stage.targets()
        return stage.runs_user_code and (self._field in targets or any(each.sources(targets) for each in later))

    def finish(self, chunk: Chunk) -> Chunk:
        """Only the field and the lengths of padded fields are kept, so that no other file is opened."""
        wanted = {self._field, *(key for padding in self._paddings for key in (*padding.keys, padding.length))}
        if self._field in chunk.columns:
            chunk.columns = {key: column for key, column in chunk.columns.items() if key in wanted}
            chunk.partial_keys &= wanted
            return chunk.resolved()
        return chunk

    def in_chunks(self, samples: np.ndarray, seeding: SeedContext, map_chunks: MapChunks) -> np.ndarray:
        """The lengths of any number of indices."""
        step = _OWN_CHUNK_SIZE if self._is_users else _IMAGE_CHUNK_SIZE if self._image_keys else _TEXT_CHUNK_SIZE
        chunks = (samples[start : start + step].tolist() for start in range(0, len(samples), step))
        run = map_chunks if len(samples) > 2 * _TRIAL_SAMPLES else map
        return np.concatenate([np.empty(0, np.int32), *run(partial(self.lengths, seeding=seeding), chunks)])

    def all_lengths(self, map_chunks: MapChunks) -> np.ndarray:
        lengths = self.in_chunks(np.arange(len(self._view)), self._view.seeding(), map_chunks)
        if self._is_users and self._paddings and len(lengths) > 50 and not np.ptp(lengths):
            raise ConfigError(
                f"every {self._field!r} has the length {lengths[0]}, so it looks padded. Keep the processor's own keys "
                "in the sample, or name a field that holds the unpadded length.",
                "bucket_by",
            )
        return lengths

    def lengths(self, samples: list[Any], seeding: SeedContext) -> np.ndarray:
        """The lengths of `samples`, which are indices or items of a stream."""
        chunk = with_named_parts(self._view.fetch(samples, seeding, Stats(), self))
        if chunk.indices and (self._field not in chunk.columns or self._field in chunk.partial_keys):
            raise ConfigError(
                f"not every sample has {self._field!r}.{suggest(self._field, chunk.columns)}", self._option
            )
        found = dict(zip(chunk.indices, lengths_in(chunk, self._field, self._paddings), strict=True))
        numbers = samples if self._view.stream is None else map(number_of, samples)
        return np.array([found.get(number, DROPPED) for number in numbers], np.int32)


def lengths_in(chunk: Chunk, field: str, paddings: Sequence[Padding]) -> list[int]:
    """The length of `field` in each sample of the chunk."""
    if not chunk.indices:
        return []
    for padding in paddings:
        if field in padding.keys and (lengths := unpadded(chunk, padding)) is not None:
            return lengths
    try:
        return [length_of(value) for value in entries(chunk.columns[field])]
    except TypeError:
        raise ConfigError(
            f"{field!r} has no length: it must be a text, list, tensor or whole number", "bucket_by"
        ) from None


def unpadded(chunk: Chunk, padding: Padding) -> list[int] | None:
    """Each sample's length without padding. None if a subclass returns something else, such as a sentence vector."""
    if padding.length in chunk.columns and padding.length not in chunk.partial_keys:
        lengths = chunk.columns[str(padding.length)]
        if isinstance(lengths, torch.Tensor):
            return lengths.reshape(len(lengths), -1).sum(1).tolist()
        return [int(torch.as_tensor(value).sum()) for value in lengths]
    # A dataset that calls the processor itself may not have kept the length.
    values: Any = entries(chunk.columns.get(padding.keys[0], [None])) if padding.keys else [None]
    if not all(isinstance(value, torch.Tensor) and value.ndim > value.is_floating_point() for value in values):
        return None
    used_rows = (np.flatnonzero(value.ne(0).numpy().any(tuple(range(1, value.ndim)))) for value in values)
    return [int(rows[-1]) + 1 if len(rows) else 0 for rows in used_rows]
