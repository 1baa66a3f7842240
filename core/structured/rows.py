"""Fields in which each example has any number of rows, and the shifting of indices that point at such rows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from mmproc.core.errors import DataError
from .field import Field
from .links import Links
from .place import Place
from .tensors import Number, holds, mask_of, whole_numbers
from .tree import is_record, mapped, parts_of, rebuilt

Merged = tuple[torch.Tensor, list[Any]]
"""A part of a batch, and its extent in each example."""


class Rows(Field):
    """The batch has B examples and N rows, and at most M rows in one example."""

    group: str | None = None
    into: str | None = None
    start = 0

    counts: torch.Tensor
    """[B]: each example's number of rows."""
    row_mask: torch.Tensor
    """[B, M]: true where `unflatten` puts a row."""
    shifts: torch.Tensor
    """[B]: what was added to each example's indices."""

    def __len__(self) -> int:
        """The number of rows."""
        return len(first_part(self.values))

    @property
    def batch_size(self) -> int:
        self._require_batch()
        return len(self.counts)

    @property
    def offsets(self) -> torch.Tensor:
        """[B]: each example's first row."""
        return self.counts.cumsum(0) - self.counts

    @property
    def example_index(self) -> torch.Tensor:
        """[N]: the example that each row belongs to."""
        return torch.repeat_interleave(self.counts, output_size=len(self))

    @property
    def flattener(self) -> torch.Tensor:
        """[N]: each row's place among the B × M."""
        device = self.counts.device
        gaps = torch.arange(len(self.counts), device=device) * self.row_mask.shape[1] - self.offsets
        return torch.arange(len(self), device=device) + gaps[self.example_index]

    @property
    def unflattener(self) -> torch.Tensor:
        """[B, M]: the row at each place, and 0 in the padding."""
        return self.unflatten(torch.arange(len(self), device=self.counts.device))

    def unflatten(self, rows: torch.Tensor, pad_value: Number = 0) -> torch.Tensor:
        """[N, ...] to [B, M, ...]."""
        self._require_batch()
        require_axes("unflatten", rows, (len(self),))
        if not holds(rows.dtype, pad_value):
            raise DataError(f"{rows.dtype} cannot hold the pad value {pad_value}")
        size, most = self.row_mask.shape
        padded = rows.new_full((size * most, *rows.shape[1:]), pad_value).index_copy(0, self.flattener, rows)
        return padded.view(size, most, *rows.shape[1:])

    def flatten(self, padded: torch.Tensor) -> torch.Tensor:
        """[B, M, ...] to [N, ...]."""
        self._require_batch()
        require_axes("flatten", padded, self.row_mask.shape)
        return padded.flatten(0, 1).index_select(0, self.flattener)

    def _set_counts(self, counts: list[int], place: Place, links: Links) -> None:
        self.counts = whole_numbers(counts, first_part(self.values).device)
        self.row_mask = mask_of(self.counts, max(counts))
        if self.group is not None:
            links.add_group(self.group, self.counts, place)

    def _shift_later(self, place: Place, links: Links) -> None:
        if (into := self.into) is not None:
            links.waiting.append(lambda: self._shift(links.counts_of(into, place), place))

    def _shift(self, limits: torch.Tensor, place: Place) -> None:
        limits, owners = limits.to(self.counts.device), self.example_index
        self.shifts = limits.cumsum(0) - limits

        def shifted(parts: list[Any], place: Place) -> Merged:
            (indices,) = parts
            points = self._points(indices)
            if (beyond := points & (indices >= _per_row(limits, owners, indices))).any():
                position = int(owners[beyond.nonzero()[0, 0]])
                about = f"its group {self.into!r} has {int(limits[position])} rows"
                raise place.fault(position, f"has the index {int(indices[beyond][0])}, but {about}")
            return indices + points * _per_row(self.shifts, owners, indices), []

        self.values = merge_parts([self.values], place, shifted)[0]

    def _points(self, indices: torch.Tensor) -> torch.Tensor:
        """True but for sentinels and padding. Shifting does not change the answer."""
        return indices >= self.start

    def _unshifted(self, values: Any) -> Any:
        if self.into is None:
            return values
        owners = self.example_index
        return mapped(values, lambda indices: indices - self._points(indices) * _per_row(self.shifts, owners, indices))


def _per_row(per_example: torch.Tensor, owners: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return per_example.index_select(0, owners).view(len(owners), *[1] * (like.ndim - 1))


def require_axes(action: str, tensor: torch.Tensor, axes: tuple[int, ...]) -> None:
    if tensor.shape[: len(axes)] != axes:
        raise DataError(f"{action} needs a tensor whose shape starts with {list(axes)}, got {list(tensor.shape)}")


def _named_parts(values: Any) -> Mapping[Any, Any] | None:
    """A dict or dataclass holds several parts with the same rows."""
    is_one = isinstance(values, torch.Tensor | list) or not (isinstance(values, Mapping) or is_record(values))
    return None if is_one else parts_of(values) or None


def first_part(values: Any) -> Any:
    parts = _named_parts(values)
    return values if parts is None else first_part(next(iter(parts.values())))


def merge_parts(column: list[Any], place: Place, merge: Callable[[list[Any], Place], Merged]) -> tuple[Any, list[Any]]:
    """Merges each part. All must have the same extents."""
    first = _named_parts(column[0])
    if first is None:
        return merge(column, place)
    place.require_same(column, lambda values: f"the parts {sorted(map(str, _named_parts(values) or ()))}")
    examples = [_named_parts(values) or {} for values in column]
    merged = {key: merge_parts([parts[key] for parts in examples], place.below(key), merge) for key in first}
    model, (_, extents) = next(iter(merged.items()))
    for key, (_, others) in merged.items():
        for position, (one, other) in enumerate(zip(extents, others, strict=True)):
            if one != other:
                raise place.fault(position, f"has parts of unlike lengths: {one} in {model!r}, {other} in {key!r}")
    return rebuilt(column[0], {key: part for key, (part, _) in merged.items()}), extents


def split_parts(values: Any, split: Callable[[torch.Tensor], list[Any]]) -> list[Any]:
    """Undoes `merge_parts`."""
    parts = _named_parts(values)
    if parts is None:
        return split(values)
    columns = [split_parts(part, split) for part in parts.values()]
    return [rebuilt(values, dict(zip(parts, row, strict=True))) for row in zip(*columns, strict=True)]


def jagged(rows: torch.Tensor, lengths: torch.Tensor, longest: int) -> torch.Tensor:
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return torch.nested.nested_tensor_from_jagged(rows, bounds, max_seqlen=longest)
