"""Measuring the unpadded lengths of samples, for buckets."""

from typing import Any

import numpy as np
import torch

from mmproc.core.chunk import Chunk, entries
from mmproc.core.deferred import Deferred, has_deferred
from mmproc.core.errors import ConfigError, suggest
from mmproc.core.pipeline import DeferredStage, Observer, Stage, opens_files
from mmproc.core.processor import Padding, trait
from mmproc.core.stats import Stats
from mmproc.core.text import length_of
from mmproc.datasets.dataset import DatasetView, LeafView, with_named_parts
from mmproc.datasets.sources.records import number_of

DROPPED = -1
"""The length of a sample that a filter dropped while it was measured."""

_TEXT_CHUNK_SIZE, _IMAGE_CHUNK_SIZE, _OWN_CHUNK_SIZE = 1024, 128, 32


def measure(view: DatasetView, field: str) -> np.ndarray:
    """The length of `field` in each sample."""
    return view.per_sample(lambda leaf: LengthEstimator(leaf, field).all_lengths())


class LengthEstimator(Observer):
    """Runs as little of a pipeline as it takes to learn the length of one field, with the first epoch's seeds.

    A stage that asks for a picture gets the real one. Built-in stages on files run only if their result is read.
    """

    def __init__(self, leaf: LeafView, field: str) -> None:
        self._leaf, self._field, self._paddings, self._stages = leaf, field, leaf.paddings, leaf.stages
        self._substitutes: dict[str, Stage] = {}
        self._image_keys = leaf.fields.image_keys if leaf.fields else []
        after_random_stage = False
        for stage in self._stages:
            if substitute := trait(stage.processor, "stage_for_lengths"):
                self._substitutes[stage.name] = substitute(stage, after_random_stage)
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
        if stage.name not in self._substitutes and opens_files(stage, chunk) and not self._may_drop_an_input(stage):
            self._substitutes[stage.name] = DeferredStage(stage)
        return self._substitutes.get(stage.name, stage)

    def _may_drop_an_input(self, stage: Stage) -> bool:
        """A user's step in a chain may drop the sample, and a later reader of its result would then find none."""
        later, targets = self._stages[self._stages.index(stage) + 1 :], stage.targets()
        return stage.runs_user_code and (self._field in targets or any(each.sources(targets) for each in later))

    def finish(self, chunk: Chunk) -> Chunk:
        """Only the field and the lengths of padded fields are kept, so that no other file is opened."""
        wanted = {self._field, *(key for padding in self._paddings for key in (*padding.keys, padding.length))}
        if self._field in chunk.columns:
            chunk.columns = {key: column for key, column in chunk.columns.items() if key in wanted}
            chunk.partial_keys &= wanted
            return chunk.resolved()
        return chunk

    def all_lengths(self) -> np.ndarray:
        leaf, size = self._leaf, len(self._leaf)
        step = _OWN_CHUNK_SIZE if leaf.source is None else _IMAGE_CHUNK_SIZE if self._image_keys else _TEXT_CHUNK_SIZE
        lengths = np.empty(size, np.int32)
        for start in range(0, size, step):
            lengths[start : start + step] = self.lengths(list(range(start, min(start + step, size))))
        if leaf.source is None and self._paddings and size > 50 and not np.ptp(lengths):
            raise ConfigError(
                f"every {self._field!r} has the length {lengths[0]}, so it looks padded. Keep the processor's own keys "
                "in the sample, or name a field that holds the unpadded length.",
                "bucket_by",
            )
        return lengths

    def lengths(self, samples: list[Any]) -> np.ndarray:
        """The lengths of `samples`, which are indices or items of a stream."""
        chunk = with_named_parts(self._leaf.fetch(samples, self._leaf.seeding(), Stats(), self))
        if chunk.indices and (self._field not in chunk.columns or self._field in chunk.partial_keys):
            raise ConfigError(
                f"not every sample has {self._field!r}.{suggest(self._field, chunk.columns)}", "bucket_by"
            )
        found = dict(zip(chunk.indices, self._lengths_in(chunk), strict=True))
        numbers = samples if self._leaf.stream is None else map(number_of, samples)
        return np.array([found.get(number, DROPPED) for number in numbers], np.int32)

    def _lengths_in(self, chunk: Chunk) -> list[int]:
        if not chunk.indices:
            return []
        for padding in self._paddings:
            if self._field in padding.keys and (lengths := unpadded(chunk, padding)) is not None:
                return lengths
        try:
            return [length_of(value) for value in entries(chunk.columns[self._field])]
        except TypeError:
            raise ConfigError(
                f"{self._field!r} has no length: it must be a text, list, tensor or whole number", "bucket_by"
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
