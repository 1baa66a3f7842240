"""Processed samples from any indexed dataset: ours, torch's wrappers around them, or a user's own."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ...core.chunk import Chunk, columns_of
from ...core.errors import BadSample, ConfigError, raise_with_context
from ...core.randomness import Draws
from ...core.stats import Stats
from ..base import BaseDataset, fetching_for
from ..mixing import Mix
from ..reading import REPEAT
from ..sources.objects import IterableStream, as_record, is_stream, only_stores
from ..sources.records import Records, Stream, Streamed
from .sampling import told_apart

WHOLE = ""
"""The one column of samples that are no dicts."""

_REPEATS_IN_A_SUBSET = 251
_members: "WeakKeyDictionary[Subset[Any], tuple[Any, np.ndarray]]" = WeakKeyDictionary()


def is_built_in_reader(dataset: Any) -> bool:
    return isinstance(dataset, BaseDataset) and not dataset.has_own_getitem


def is_wholly_built_in(dataset: Any) -> bool:
    return is_built_in_reader(dataset) and not dataset.pipeline.runs_user_code


def is_subset(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is Subset.__getitem__


def is_concatenation(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is ConcatDataset.__getitem__


def innermost(dataset: Any) -> Iterator[Any]:
    """The datasets inside any Subsets and ConcatDatasets."""
    if is_subset(dataset) or is_concatenation(dataset):
        for part in [dataset.dataset] if is_subset(dataset) else dataset.datasets:
            if isinstance(part, Mix):
                raise ConfigError("a Mix inside another dataset would lose its weights. Make it the outermost one.")
            yield from innermost(part)
    else:
        yield dataset


def draws_of(dataset: Any, epoch: int = 0) -> Draws:
    """Under the seed in the dataset's config."""
    first = next(innermost(dataset))
    return Draws(first.seed if isinstance(first, BaseDataset) else 0, epoch)


def stream_of(dataset: Any) -> Stream | None:
    """The dataset's records, if they can only be read front to back."""
    if isinstance(dataset, BaseDataset):
        return dataset.records if is_built_in_reader(dataset) and isinstance(dataset.records, Stream) else None
    if not (hasattr(dataset, "__iter__") if is_stream(dataset) else hasattr(dataset, "__len__")):
        raise ConfigError(f"must have __getitem__ and __len__, or __iter__; got {dataset!r:.80}", "dataset")
    return IterableStream(dataset) if is_stream(dataset) else None


def fetch(dataset: Any, indices: list[Any], draws: Draws, stats: Stats) -> Chunk:
    """The samples that were kept, in order."""
    if is_built_in_reader(dataset):
        chunk: Chunk = dataset.run(indices, draws, stats)
        return chunk
    if isinstance(indices[0], Streamed):  # A user's stream gives finished samples.
        chunk = chunk_of([item.number for item in indices], [item.raw for item in indices], draws, stats)
        if len(chunk) < len(indices):
            stats.dropped["__iter__"] += len(indices) - len(chunk)
        return chunk
    if is_subset(dataset):
        members = _told_apart_members(dataset)
        inner = [int(members[index % REPEAT]) + (index - index % REPEAT) * _REPEATS_IN_A_SUBSET for index in indices]
        return _fetch_renumbered(dataset.dataset, inner, indices, draws, stats)
    if is_concatenation(dataset):
        return _fetch_from_parts(dataset, indices, draws, stats)
    return _fetch_singly(dataset, indices, draws, stats)


def fetch_records(dataset: Any, indices: list[Any], draws: Draws, stats: Stats) -> Chunk:
    """As `fetch`, but the parts of a sample that is a tuple get names."""
    chunk = fetch(dataset, indices, draws, stats)
    if WHOLE in chunk.columns:
        return chunk_of(chunk.indices, list(map(as_record, chunk.columns[WHOLE])), draws, stats)
    return chunk


def _told_apart_members(subset: Subset[Any]) -> np.ndarray:
    """A subset may list a sample several times, to oversample it."""
    known = _members.get(subset)
    if known is None or known[0] is not subset.indices or len(known[1]) != len(subset.indices):
        size = len(subset.dataset)  # type: ignore[arg-type]
        members = np.asarray(subset.indices, np.int64)
        if not -size <= members.min() <= members.max() < size:
            raise ConfigError(
                f"a Subset has indices from {members.min()} to {members.max()}, but its dataset has {size}"
            )
        known = _members[subset] = subset.indices, told_apart(members % size)
    return known[1]


def _fetch_renumbered(dataset: Any, inner: list[int], outer: list[int], draws: Draws, stats: Stats) -> Chunk:
    chunk = fetch(dataset, inner, draws, stats)
    describe, to_inner = chunk.describe, dict(zip(outer, inner, strict=True))
    pairs = zip(inner, outer, strict=True)
    chunk.indices = [next(o for i, o in pairs if i == kept) for kept in chunk.indices]
    chunk.describe = lambda index: describe(to_inner[index])
    return chunk


def _fetch_from_parts(dataset: ConcatDataset[Any], indices: list[int], draws: Draws, stats: Stats) -> Chunk:
    by_part: dict[int, list[int]] = {}
    for index in indices:
        by_part.setdefault(bisect_right(dataset.cumulative_sizes, index % REPEAT), []).append(index)
    chunks, describers = [], {}
    for part, outer in by_part.items():
        inner = [index - (dataset.cumulative_sizes[part - 1] if part else 0) for index in outer]
        chunks.append(_fetch_renumbered(dataset.datasets[part], inner, outer, draws.branch(f"part {part}"), stats))
        describers.update(dict.fromkeys(outer, chunks[-1].describe))
    if len(chunks) == 1:
        return chunks[0]
    joined = Chunk.join(chunks)
    joined.describe = lambda index: describers[index](index)
    place = {index: position for position, index in enumerate(indices)}
    return joined.take(sorted(range(len(joined)), key=lambda position: place[joined.indices[position]]))


def _fetch_singly(dataset: Any, indices: list[int], draws: Draws, stats: Stats) -> Chunk:
    began, before = perf_counter(), (stats.dropped.total(), sum(stats.seconds.values()))
    if only_stores(dataset):
        samples = [dataset[index % REPEAT] for index in indices]
    else:
        samples, skips_faults = [], isinstance(dataset, BaseDataset) and dataset.entry.on_error == "skip"
        with fetching_for(draws, stats) as fetching:
            for index in indices:
                fetching.begin(index)
                try:
                    samples.append(dataset[index % REPEAT])
                except Exception as error:
                    where = f"{type(dataset).__name__}.__getitem__, sample {index % REPEAT}"
                    if not (skips_faults and isinstance(error, BadSample)):
                        raise_with_context(error, where)
                    stats.skip(where, error)
                    samples.append(None)
    # One of our datasets inside the user's has counted its own drops and time.
    uncounted = sum(sample is None for sample in samples) - (stats.dropped.total() - before[0])
    if uncounted > 0:
        stats.dropped["__getitem__"] += uncounted
    stats.seconds["__getitem__"] += perf_counter() - began - (sum(stats.seconds.values()) - before[1])
    return chunk_of(indices, samples, draws, stats)


def chunk_of(indices: list[int], samples: list[Any], draws: Draws, stats: Stats) -> Chunk:
    indices = [index for index, sample in zip(indices, samples, strict=True) if sample is not None]
    samples = [sample for sample in samples if sample is not None]
    if all(isinstance(sample, dict | Mapping) for sample in samples):
        return Chunk(indices, *columns_of(samples), draws, stats, _by_index)
    return Chunk(indices, {WHOLE: samples}, set(), draws, stats, _by_index)


def _by_index(index: int) -> str:
    return f"sample {index % REPEAT}"


def thread_hazard(dataset: Any) -> str | None:
    """Why the dataset cannot be read from several threads, if it cannot."""
    for part in innermost(dataset):
        if is_built_in_reader(part):
            if isinstance(part.records, Records) and part.records.runs_user_code:
                return "its source runs code that may use the global generators"
            for stage in part.pipeline.stages:
                if not stage.thread_safe:
                    return f"{stage.name!r} is not known to be safe in threads"
        elif isinstance(part, BaseDataset) or not (only_stores(part) or is_stream(part)):
            return f"{type(part).__name__}.__getitem__ is not known to be safe in threads"
    return None
