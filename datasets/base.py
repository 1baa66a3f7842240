"""The dataset: records, fields and processors from one config entry."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import torch
from torch.utils.data import Dataset

from ..core.chunk import Chunk
from ..core.config import frozen_text, require
from ..core.errors import config_path
from ..core.params import parse_params
from ..core.pipeline import Pipeline
from ..core.randomness import Draws, borrowed_globals, seed_globals
from ..core.sample import Sample
from ..core.stats import Stats
from ..processors.parallel import check_chain
from .declarations import check_fields, parse_rules
from .entry import Entry, is_training, with_split_files, with_split_overrides
from .fields import Fields
from .members import Members
from .reading import Reader, report_faults
from .sources.opening import open_source
from .sources.records import Records, Source, Stream
from .visits import Visits, in_plain_data_loader


@dataclass
class Fetching:
    """Users' `__getitem__` methods run inside one. The datasets that they read take their draws from it."""

    draws: Draws
    stats: Stats
    _index: int = 0
    _reads: int = 0

    def begin(self, index: int) -> None:
        self._index, self._reads = index, 0
        seed_globals(self.draws.for_samples("__getitem__", [index])[0])

    def draws_for(self, samples: list[Any]) -> Draws:
        """A sample that is only passed on keeps its draws. A second view of it, or another sample, gets new ones."""
        self._reads += 1
        is_passed_on = self._reads == 1 and samples == [self._index]
        return self.draws if is_passed_on else self.draws.branch(f"read {self._reads} for {self._index}")


_outer: ContextVar[Fetching | None] = ContextVar("outer", default=None)


@contextmanager
def fetching_for(draws: Draws, stats: Stats) -> Iterator[Fetching]:
    token = _outer.set(fetching := Fetching(draws, stats))
    try:
        with borrowed_globals():
            yield fetching
    finally:
        _outer.reset(token)


class BaseDataset(Dataset[Any]):
    """Reads `annotations` and runs its members on each record.

    A subclass that defines `__getitem__` calls the members itself. It may read `self.records[i]`, or take
    `self.raw_sample(i)` or the finished `super().__getitem__(i)`.
    """

    def __init__(self, config: Any = None, split: Any = "train", *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        if isinstance(config, str):  # MMF's order: name, config, split
            name, config, split = config, split, args[0] if args else "train"
        if "entry" not in vars(self):
            self.configure(name, config, kwargs.get("dataset_type", split))

    def configure(self, name: str, config: Any, split: str, source: Source | None = None) -> None:
        """Everything but reading. `build_dataset` does this before `__init__`, so a subclass need not call ours."""
        block = with_split_overrides(config, split)
        self.config = frozen_text(block)
        self.dataset_name, self.dataset_type, self.training = name, split, is_training(split)
        self._block = block
        self._visits = Visits()
        self._faults: set[str] = set()
        if source is not None:
            self.records = source
        # A class that reads for itself may give `annotations` and other keys a meaning of its own.
        own = ("annotations", "images", "fields") if self.has_own_getitem else ()
        shared = {key: value for key, value in block.items() if key not in own}
        self.entry = self._parse(shared if own else with_split_files(block, split))
        self.data_dir, self.seed = self.entry.data_dir, self.entry.seed
        self._collate_rules = parse_rules(self.entry.collate)
        self._members = Members(block)
        self._members.attach(self, self.data_dir, self.training)

    def _parse(self, block: dict[str, Any]) -> Entry:
        require(block)
        return parse_params(Entry, block, allow_extra=type(self) is not BaseDataset)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__getitem__" in vars(cls):
            cls.__getitem__ = _seeded(cls.__getitem__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_members" in vars(self) and name in self._members.specs:
            for derived in ("pipeline", "reader"):  # A member was replaced.
                vars(self).pop(derived, None)

    @property
    def has_own_getitem(self) -> bool:
        return type(self).__getitem__ is not BaseDataset.__getitem__

    @cached_property
    def _reading(self) -> Entry:
        return self._parse(with_split_files(self._block, self.dataset_type)) if self.has_own_getitem else self.entry

    @cached_property
    def records(self) -> Any:
        """The raw records: `records[i]` is a dict."""
        images = self._block.get("images")
        training_images = images.get("train") if isinstance(images, dict) else None
        return open_source(self._reading, training_images if isinstance(training_images, str) else None)

    @cached_property
    def fields(self) -> Fields:
        with borrowed_globals():
            return Fields(self._reading, self.records)

    @cached_property
    def pipeline(self) -> Pipeline:
        """The stages, in order. Printing it shows the plan."""
        pipeline = Pipeline(self._members.stages(self))
        names = self.fields.names
        with config_path("processors"):
            pipeline.check_keys(names or [], all_known=names is not None)
            check_chain(pipeline.stages, names or [])
        if names is not None and not self.has_own_getitem:
            check_fields(self._collate_rules, names, pipeline.stages)
        if self.entry.cache is None:
            return pipeline
        from .caching.attach import attach_cache  # It needs POSIX, which nothing else does.

        samples = len(self.records) if isinstance(self.records, Records) else 1_000_000
        return attach_cache(pipeline, self.fields, self.entry, self.entry.cache, samples)

    def set_epoch(self, epoch: int) -> None:
        """Fix the epoch of `dataset[i]`, and of a plain DataLoader. `build_loader` keeps its own."""
        self._visits.set_epoch(operator.index(epoch))

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.records, self.fields, self.entry.on_error == "skip", self.pipeline.runs_user_code)

    def run(self, samples: list[Any], draws: Draws, stats: Stats) -> Chunk:
        """The finished samples for these indices, or items of the stream."""
        return self.pipeline.run(self.reader.read(samples, draws, stats)).resolved()

    def raw_sample(self, index: int) -> Sample:
        """A record's fields, with its image decoded, before any processor has run."""
        samples = [self._position(index)]
        strict = Reader(self.records, self.fields, skips_faults=False)
        return _samples(strict.read(samples, *self._context(samples)).resolved())[0]

    def __len__(self) -> int:
        if not isinstance(self.records, Records | Sequence):
            raise TypeError(f"the dataset {self.dataset_name!r} is a stream, which has no length or indices")
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        """A Sample, or None if a processor dropped it. A list or slice gives a list of those."""
        several = self._several(index)
        indices = [self._position(i) for i in ([index] if several is None else several)]
        samples = self._fetch(indices, counts_as_visit=in_plain_data_loader())
        return samples[0] if several is None else samples

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a plain DataLoader calls."""
        if not self.has_own_getitem:
            return self._fetch([self._position(index) for index in indices], counts_as_visit=True)
        return [self._own_sample(type(self).__getitem__, index, counts_as_visit=True) for index in indices]

    def __iter__(self) -> Iterator[Any]:
        """The samples that are kept."""
        if not self.has_own_getitem and isinstance(self.records, Stream):
            items = (item for shard in range(self.records.shard_count) for item in self.records.scan(shard))
            return (sample for item in items for sample in self._kept([item], None).values())
        return (sample for index in range(len(self)) if (sample := self[index]) is not None)

    def _several(self, index: Any) -> Sequence[int] | None:
        if isinstance(index, slice):
            return range(len(self))[index]
        if not (isinstance(index, list | tuple | range) or getattr(index, "ndim", 0) > 0):
            return None
        chosen = torch.as_tensor(index)
        return torch.arange(len(self))[chosen].tolist() if chosen.dtype == torch.bool else chosen.tolist()

    def _position(self, index: int) -> int:
        size = len(self.records) if self.has_own_getitem else len(self)
        if not -size <= operator.index(index) < size:
            raise IndexError(f"sample {index} is out of range: the dataset has {size}")
        return operator.index(index) % size

    def _context(self, samples: list[Any], epoch: int | None = None) -> tuple[Draws, Stats]:
        if outer := _outer.get():
            return outer.draws_for(samples), outer.stats
        return Draws(self.seed, (self._visits.epoch or 0) if epoch is None else epoch), Stats()

    def _epochs(self, indices: Sequence[int], counts_as_visit: bool) -> Sequence[int | None]:
        return self._visits.count(indices) if counts_as_visit and not _outer.get() else [None] * len(indices)

    def _fetch(self, indices: list[int], counts_as_visit: bool) -> list[Sample | None]:
        epochs = self._epochs(indices, counts_as_visit)
        if len(set(epochs)) != 1 or len(set(indices)) < len(indices):
            return [self._kept([index], epoch).get(index) for index, epoch in zip(indices, epochs, strict=True)]
        return list(map(self._kept(indices, epochs[0]).get, indices))

    def _kept(self, samples: list[Any], epoch: int | None) -> dict[int, Sample]:
        chunk = self.run(samples, *self._context(samples, epoch))
        if not _outer.get():  # A loader does this for itself.
            self._report(chunk.stats.faults)
        return dict(zip(chunk.indices, _samples(chunk), strict=True))

    def _report(self, faults: list[str]) -> None:
        self._faults.update(faults)
        report_faults(faults, len(self._faults), self.entry.max_errors)

    def _own_sample(self, getitem: Callable[..., Any], index: int, counts_as_visit: bool) -> Any:
        with fetching_for(*self._context([index], self._epochs([index], counts_as_visit)[0])) as fetching:
            fetching.begin(index + len(self) if index < 0 else index)
            return getitem(self, index)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dataset_name!r}, split={self.dataset_type!r})"


def _seeded(getitem: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a subclass's `__getitem__` draw by seed, epoch and sample, and take lists and slices."""

    @wraps(getitem)
    def seeded(self: BaseDataset, index: Any) -> Any:
        if (several := self._several(index)) is not None:
            return [seeded(self, each) for each in several]
        if _outer.get() or not hasattr(index, "__index__") or "_visits" not in vars(self):
            return getitem(self, index)
        return self._own_sample(getitem, operator.index(index), counts_as_visit=in_plain_data_loader())

    return seeded


def _samples(chunk: Chunk) -> list[Sample]:
    return [Sample(row) for row in chunk.rows()]
