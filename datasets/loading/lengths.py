"""Samples' unpadded lengths: measuring them for buckets, and cutting a batch's padding to fit."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from ...core.chunk import ABSENT, Chunk, Column, Deferred, entries, has_deferred
from ...core.errors import ConfigError, suggest
from ...core.pipeline import Pipeline
from ...core.processor import Padding, claim
from ...core.randomness import Draws
from ...core.registry import is_built_in
from ...core.stage import Stage
from ...core.stats import Stats
from ...processors.parallel.filters import length_of
from ..members import members_of
from ..sources.objects import as_record
from .fetching import WHOLE, draws_of, fetch, innermost, is_built_in_reader, is_concatenation, is_subset

DROPPED = -1
"""The length of a sample that a filter dropped while it was measured."""

_AT_ONCE = 1024


def paddings_of(dataset: Any) -> list[Padding]:
    """The padded fields of the dataset's samples, under the keys that the samples have."""
    found: dict[Padding, None] = {}
    for part in innermost(dataset):
        members = members_of(part)
        for stage in members.stages(part) if members else ():
            if padding := getattr(stage.processor, "padding", None):
                keys = tuple(target for key in padding.keys if (target := stage.outputs.get(key, key)))
                found[Padding(keys, padding.length and stage.outputs.get(padding.length, padding.length))] = None
    return list(found)


def measure(dataset: Any, field: str) -> np.ndarray:
    if is_subset(dataset):
        return measure(dataset.dataset, field)[np.asarray(dataset.indices)]
    if is_concatenation(dataset):
        return np.concatenate([measure(part, field) for part in dataset.datasets])
    lengths = np.empty(len(dataset), np.int32)
    ruler = Ruler(dataset, field)
    # A dataset that reads for itself gives whole samples, images and all.
    step = _AT_ONCE if is_built_in_reader(dataset) else 32
    for start in range(0, len(lengths), step):
        indices = list(range(start, min(start + step, len(lengths))))
        lengths[start : start + step] = ruler.lengths(indices, indices)
    if not is_built_in_reader(dataset) and paddings_of(dataset) and len(lengths) > 50 and not np.ptp(lengths):
        raise ConfigError(
            f"every {field!r} has the length {lengths[0]}, so it looks padded. Keep the processor's own keys in the "
            "sample, or name a field that holds the unpadded length.",
            "bucket_by",
        )
    return lengths


class _StandIn(Deferred):
    """In the place of an image, so that a user's stage which handles text as well can run."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self.was_read = make, False

    def resolve(self) -> Any:
        self.was_read = True
        return self._make()


def _run_without_images(stage: Stage, chunk: Chunk, image_keys: list[str]) -> Chunk:
    """First with an object that can only be passed on, then with a blank picture. Failing both, it is left out."""
    for make in (object, partial(Image.new, "RGB", (256, 256))):
        stand_in = _StandIn(make)
        columns = chunk.columns | {key: [stand_in] * len(chunk) for key in image_keys}
        try:
            result = Pipeline([stage]).run(replace(chunk, columns=columns, patchy=set(chunk.patchy)))
        except Exception:
            if not stand_in.was_read:
                raise
            continue
        if make is object or len(result) == len(chunk):  # Dropping a blank picture says nothing of the real one.
            return result
    return chunk


class Ruler:
    """Runs as little of a dataset's pipeline as it takes to learn the length of one field."""

    def __init__(self, dataset: Any, field: str) -> None:
        self._dataset, self._field = dataset, field
        self._paddings = paddings_of(dataset)
        self._stages = list(self._needed_stages(dataset)) if is_built_in_reader(dataset) else None

    def _needed_stages(self, dataset: Any) -> Iterator[Stage]:
        """Random stages are left out where that is known to be harmless, or give a stand-in that draws nothing."""
        after_noise = False
        for stage in dataset.pipeline.stages:
            targets = {stage.outputs.get(key, key) for key in stage.writes or ()}
            only_perturbs = (
                is_built_in(type(stage.processor))
                and not stage.deterministic
                and stage.writes is not None
                and targets <= {*stage.sources(filter(None, targets))}
                and not getattr(stage.processor, "padding", None)
            )
            if stand_in := claim(stage.processor, "while_measuring"):
                yield stand_in(stage, after_noise)
            elif not (stage.takes_files or only_perturbs):
                yield stage
            after_noise |= not (stage.deterministic or stage.takes_files)

    def lengths(self, samples: list[Any], numbers: list[int]) -> np.ndarray:
        draws = draws_of(self._dataset)
        chunk = fetch(self._dataset, samples, draws, Stats()) if self._stages is None else self._run(samples, draws)
        if WHOLE in chunk.columns:
            chunk.columns = {
                self._field: [as_record(sample).get(self._field, ABSENT) for sample in chunk.columns[WHOLE]]
            }
        if chunk.indices and (self._field not in chunk.columns or self._field in chunk.patchy):
            raise ConfigError(
                f"not every sample has {self._field!r}.{suggest(self._field, chunk.columns)}", "bucket_by"
            )
        found = dict(zip(chunk.indices, self._lengths_in(chunk), strict=True))
        return np.array([found.get(number, DROPPED) for number in numbers], np.int32)

    def _run(self, samples: list[Any], draws: Draws) -> Chunk:
        chunk: Chunk = self._dataset.reader.read(samples, draws, Stats())
        image_keys = [key for key in self._dataset.fields.image_keys if has_deferred(chunk.columns.get(key, []))]
        for stage in self._stages or ():
            if not (is_built_in(type(stage.processor)) and stage.reads and stage.sources(image_keys)):
                chunk = _run_without_images(stage, chunk, image_keys)
        if self._field in image_keys:
            raise ConfigError("cannot be an image, since images are not decoded for it", "bucket_by")
        if has_deferred(chunk.columns.get(self._field, [])):  # such as a file of region features
            chunk = replace(chunk, columns={self._field: chunk.columns[self._field]}, patchy=set()).resolved()
        return chunk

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
    """None if the field is not what the processor declares, as with a subclass that makes a sentence vector."""
    if padding.length in chunk.columns and padding.length not in chunk.patchy:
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


def fit_padding(chunk: Chunk, paddings: list[Padding], has_users_fields: bool) -> None:
    """Make each padded field as long as its longest sample, and never shorter than 1."""
    for padding in paddings:
        lengths = unpadded(chunk, padding)
        if lengths is None:
            continue
        keys = [key for key in padding.keys if key in chunk.columns and key not in chunk.patchy]
        if has_users_fields and (twin := _undeclared_twin(chunk, keys, paddings)):
            message = (
                f"{keys[0]!r} is not cut to the batch's longest sample, since {twin!r} would then no longer fit it."
            )
            warnings.warn(
                f"{message} Declare both in the processor's `padding`, or pass cut_padding=False.", stacklevel=2
            )
            continue
        fitted = {key: _fitted(chunk.columns[key], max(*lengths, 1)) for key in keys}
        if all(column is not None for column in fitted.values()):
            chunk.columns.update(fitted)  # type: ignore[arg-type]


def _undeclared_twin(chunk: Chunk, keys: list[str], paddings: list[Padding]) -> str | None:
    """A field of whole numbers in the shape of a padded one, such as a mask that user code has renamed."""
    shapes = {tuple(value.shape[:1]) for key in keys if isinstance(value := chunk.columns[key][0], torch.Tensor)}
    for key in chunk.columns.keys() - {key for padding in paddings for key in padding.keys}:
        value = chunk.columns[key][0]
        if isinstance(value, torch.Tensor) and not value.is_floating_point() and tuple(value.shape) in shapes:
            return key
    return None


def _fitted(column: Column, longest: int) -> Column | None:
    """None if more than padding would be cut off: a later stage has made something else of the field."""
    if isinstance(column, list) and all(isinstance(value, list) for value in column):
        return (
            [value[:longest] for value in column]
            if all(len(set(map(repr, value[longest:]))) < 2 for value in column)
            else None
        )
    if isinstance(column, list):
        if not all(isinstance(value, torch.Tensor) and value.ndim for value in column):
            return None
        if min(map(len, column)) >= longest:  # They may have been padded to different sizes.
            only_padding = all((value[longest:] == value.flatten()[-1]).all() for value in column)
            return [value[:longest] for value in column] if only_padding else None
        column = pad_sequence(column, batch_first=True)
    if column.ndim < 2:
        return None
    excess = column[:, longest:]
    return column[:, :longest].contiguous() if not excess.numel() or (excess == excess.flatten()[0]).all() else None
