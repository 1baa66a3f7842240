"""The one collation: the values of a field, one per sample, become one value for the batch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from mmproc.core.structured.field import Field, refuse_batches
from mmproc.core.structured.links import Links
from mmproc.core.structured.place import Describe, Place
from mmproc.core.structured.tensors import describe_tensor, from_array, room_for
from mmproc.core.structured.tree import Node, filled, is_record, joined_path, lists_hold_nodes, parts_of, rebuilt
from .chunk import ABSENT, Column, columns_of, entries
from .errors import DataError, suggest
from .rng import SeedContext

MakeBatch = Callable[[dict[str, Any]], Any]
Rule = Callable[[Any], Field] | None
"""Makes a field type of a sample's value. None keeps the values as a list."""

_NUMBERS = (int, float, complex, np.number, np.bool_)
_UNLIKE_SHAPES = (
    "Give pictures one size, by a crop or `size: [h, w]`. "
    "To pad or flatten values or keep a list, declare `collate: {%s: pad}` (or `flatten`, or `list`) in the dataset's "
    "config and use `build_loader` or `Collator`, or wrap them in `Padded` or `Flat`."
)
_UNLIKE_LISTS = (
    "A list that holds field types is collated by position. For any number of rows, use one `Flat`, or declare the "
    "field a `list` under `collate:`."
)


def by_position(position: int) -> str:
    return f"sample {position}"


@dataclasses.dataclass
class Collation:
    """Makes one batch, by `columns` or by `samples`."""

    make_batch: MakeBatch
    """Makes the container for the fields of a mapping."""
    describe: Describe = by_position
    rules: Mapping[str, Rule] = dataclasses.field(default_factory=dict)
    """By path, from a config's `collate:` block."""
    seeding: SeedContext | None = None
    indices: Sequence[int] | None = None
    """What random fields know the samples by."""

    def columns(self, columns: Mapping[str, Column], partial_keys: set[str]) -> Any:
        return self._finished(self._columns(columns, partial_keys, ""))

    def samples(self, samples: Sequence[Any]) -> Any:
        """Whole samples. Unlike a field, a sample that is a tuple or list is collated by position."""
        if isinstance(samples[0], tuple | list):
            batch = self._by_position(samples, "", "")
            return self._finished(tuple(batch) if isinstance(batch, list) else batch)
        return self._finished(self._values(list(samples), ""))

    @cached_property
    def _links(self) -> Links:
        return Links(self.seeding, self.indices)

    @cached_property
    def _met(self) -> dict[str, bool]:
        """With rules: the paths so far, and whether each held None."""
        return {}

    def _finished(self, batch: Any) -> Any:
        for path in self.rules:
            if path not in self._met and not any(path.startswith(f"{at}.") for at, none in self._met.items() if none):
                raise DataError(
                    f"`collate:` names {path!r}, but the samples have no such field.{suggest(path, self._met)}"
                )
        if "_links" in vars(self):
            for work in vars(self).pop("_links").waiting:
                work()
        return batch

    def _columns(self, columns: Mapping[str, Column], partial_keys: set[str], prefix: str) -> Any:
        for key in partial_keys:
            has = [value is not ABSENT for value in columns[key]]
            lacking = self.describe(has.index(False))
            raise self._at(f"{prefix}{key}").fault(has.index(True), f"has it, but {lacking} does not")
        return self.make_batch(
            {
                key: column
                if isinstance(column, torch.Tensor) and not self.rules
                else self._field(column, f"{prefix}{key}")
                for key, column in columns.items()
            }
        )

    def _field(self, column: Column, path: str) -> Any:
        if self.rules:
            self._met[path] = column[0] is None
            if path in self.rules:
                return self._declared(list(entries(column)), self.rules[path], path)
        return column if isinstance(column, torch.Tensor) else self._values(column, path)

    def _declared(self, values: list[Any], rule: Rule, path: str) -> Any:
        if rule is None or all(value is None for value in values):
            return values
        return self._values(
            [value if value is None or isinstance(value, Field) else rule(value) for value in values], path
        )

    def _values(self, values: list[Any], path: str) -> Any:
        types = set(map(type, values))
        if len(types) > 1:
            self._at(path).require_same(values, _kind)
        elif types == {str} or (types == {list} and not lists_hold_nodes(values)):
            return values
        first = values[0]
        kind = _kind(first)
        if kind == "a number":
            return self._numbers(values, types, path)
        if kind == "a tensor":
            return self._stack(values, types, path)
        if kind == "a mapping":
            return self._columns(*columns_of(values), f"{path}." if path else "")
        if isinstance(first, Field):
            return first._collate(values, self._at(path), self._links)
        if kind == "a dataclass":
            return self._dataclasses(values, types, path)
        return self._by_position(values, path, _UNLIKE_LISTS) if lists_hold_nodes(values) else values

    def _numbers(self, values: list[Any], types: set[type], path: str) -> torch.Tensor:
        array = np.array(values)
        # NumPy turns whole numbers past 63 bits into floats or objects.
        if array.dtype.kind in "Of" or (array.dtype.kind == "u" and int in types):
            limit = 1 << (53 if array.dtype.kind == "f" and types != {int} else 63)
            for position, value in enumerate(values):
                if isinstance(value, int) and not -limit <= value < limit:
                    raise DataError(
                        f"field {path!r} is {value} in {self.describe(position)}, which this tensor cannot hold "
                        "exactly. Keep it as a string (`dtype: str`)."
                    )
        return torch.from_numpy(array)

    def _stack(self, values: list[Any], types: set[type], path: str) -> torch.Tensor:
        if not all(issubclass(kind, torch.Tensor) for kind in types):
            values = [from_array(value) for value in values]
        if len(traits := {(value.shape, value.dtype) for value in values}) > 1:
            one_dtype = len({dtype for _, dtype in traits}) == 1
            self._at(path).require_same(
                values, describe_tensor, _UNLIKE_SHAPES % (path or "field") if one_dtype else ""
            )
        return torch.stack(values, out=room_for(values, (len(values), *values[0].shape)))

    def _dataclasses(self, values: list[Any], types: set[type], path: str) -> Any:
        first = values[0]
        if len(types) > 1:
            self._at(path).require_same(values, lambda value: f"a {type(value).__module__}.{type(value).__qualname__}")
        parts: dict[str, Any] = {}
        if isinstance(first, Node):
            refuse_batches(values, self._at(path))
            parts["_batched"] = True
        for name in parts_of(first) or ():
            column = [getattr(value, name) for value in values]
            merged = self._field(column, joined_path(path, name))
            parts[name] = None if all(value is None for value in column) else merged
        return filled(object.__new__(type(first)), parts)  # Its __post_init__ was written for one example.

    def _by_position(self, values: Sequence[Any], path: str, advice: str) -> Any:
        self._at(path).require_same(
            values, lambda v: f"{len(v)} parts" if isinstance(v, tuple | list) else _kind(v), advice
        )
        columns = enumerate(zip(*values, strict=True))
        return rebuilt(values[0], {i: self._field(list(column), joined_path(path, i)) for i, column in columns})

    def _at(self, path: str) -> Place:
        return Place(path, self.describe)


def _kind(value: Any) -> str:
    if isinstance(value, _NUMBERS):
        return "a number"
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        return "a tensor"
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, Field):
        return f"a {type(value).__name__}"
    if is_record(value) or isinstance(value, Node):
        return "a dataclass"
    return "a string, list or object"
