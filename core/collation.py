"""The one collation: the values of a field, one per sample, become one value for the batch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from . import buffers
from .chunk import ABSENT, Column, columns_of
from .errors import DataError

MakeBatch = Callable[[dict[str, Any]], Any]
Describe = Callable[[int], str]
_NUMBERS = (int, float, complex, np.number, np.bool_)


def by_position(position: int) -> str:
    return f"sample {position}"


@dataclasses.dataclass(frozen=True)
class Collation:
    make_batch: MakeBatch
    """Makes the container for the fields of a mapping."""
    describe: Describe = by_position

    def columns(self, columns: Mapping[str, Column], patchy: set[str], path: str = "") -> Any:
        for key in patchy:
            has = [value is not ABSENT for value in columns[key]]
            self._refuse(f"{path}{key}", has.index(True), "has it", has.index(False), "does not")
        return self.make_batch(
            {
                key: column if isinstance(column, torch.Tensor) else self.values(column, f"{path}{key}")
                for key, column in columns.items()
            }
        )

    def samples(self, samples: Sequence[Any]) -> Any:
        """Whole samples. Unlike a field, a sample that is a tuple or list is collated by position."""
        first = samples[0]
        if not isinstance(first, tuple | list):
            return self.values(list(samples), "")
        self._require_same(samples, "", lambda s: f"{len(s)} parts" if isinstance(s, tuple | list) else _kind(s))
        parts = [self.values(list(part), str(i)) for i, part in enumerate(zip(*samples, strict=True))]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)

    def values(self, values: list[Any], path: str) -> Any:
        types = set(map(type, values))
        if len(types) > 1:
            self._require_same(values, path, _kind)
        elif types == {str}:
            return values
        first = values[0]
        kind = _kind(first)
        prefix = f"{path}." if path else ""
        if kind == "a number":
            return self._numbers(values, types, path)
        if kind == "a tensor":
            return self._stack(values, types, path)
        if kind == "a mapping":
            return self.columns(*columns_of(values), prefix)
        if kind == "a dataclass":
            return self._dataclasses(values, prefix)
        return values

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
            values = [_as_tensor(value) for value in values]
        first = values[0]
        if len({(value.shape, value.dtype) for value in values}) > 1:
            self._require_same(values, path, lambda value: f"{value.dtype} of shape {list(value.shape)}")
        if first.nbytes * len(values) < buffers.LARGE or not first.is_cpu or any(v.requires_grad for v in values):
            return torch.stack(values)
        return torch.stack(values, out=buffers.empty((len(values), *first.shape), first.dtype))

    def _dataclasses(self, values: list[Any], prefix: str) -> Any:
        self._require_same(values, prefix[:-1], lambda value: f"a {type(value).__name__}")
        batch = object.__new__(type(values[0]))  # Its __post_init__ was written for one example.
        for field in dataclasses.fields(values[0]):
            column = [getattr(value, field.name) for value in values]
            merged = None if all(v is None for v in column) else self.values(column, prefix + field.name)
            object.__setattr__(batch, field.name, merged)
        return batch

    def _require_same(self, values: Sequence[Any], path: str, trait: Callable[[Any], str]) -> None:
        first = trait(values[0])
        for position, value in enumerate(values):
            if trait(value) != first:
                other = "None" if value is None else trait(value)
                self._refuse(path, 0, f"has {'None' if values[0] is None else first}", position, f"has {other}")

    def _refuse(self, path: str, one: int, about_one: str, other: int, about_other: str) -> None:
        what = f"field {path!r}" if path else "the samples"
        raise DataError(
            f"cannot collate {what}: {self.describe(one)} {about_one}, but {self.describe(other)} {about_other}"
        )


def _kind(value: Any) -> str:
    if isinstance(value, _NUMBERS):
        return "a number"
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        return "a tensor"
    if isinstance(value, Mapping):
        return "a mapping"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "a dataclass"
    return "a string, list or object"


def _as_tensor(value: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    # torch takes no negative strides or foreign byte order, and warns of read-only memory.
    return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
