"""What a processor says about batching its results. It is plain data, so that an export can store it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch.nn.utils.rnn import pad_sequence

from . import buffers
from .chunk import ABSENT
from .deferred import DeferredTensor
from .errors import ConfigError


class Pieces(list[Any]):
    """The values of several samples that share one row."""


@dataclass(frozen=True)
class Join:
    """How the tensors of one field become one plain tensor. Axes that differ in size are padded."""

    kind: Literal["tokens", "rows", "concatenated"]
    """`tokens` and `rows` have a row for each sample. A packed row holds those of its samples end to end."""
    axes: int
    """Of the result. A sample's tensor has one less, or may have as many if it is `concatenated`."""
    pad_value: int | float = 0
    pad_left: bool = False
    made_from: Sequence[str] = field(default=(), compare=False)
    """The keys of the processor's input, without one of which it gives no such field."""

    def takes(self, values: Iterable[Any]) -> bool:
        """False for a field that merely has the same name, such as class numbers under `labels`."""
        axes = (self.axes - 1, self.axes) if self.kind == "concatenated" else (self.axes - 1,)
        pieces = (piece for value in values for piece in pieces_of(value))
        return all(isinstance(piece, torch.Tensor | DeferredTensor) and len(piece.shape) in axes for piece in pieces)

    def __call__(self, values: Sequence[Any]) -> torch.Tensor | None:
        """The batch of `values`, which has an entry for each row. None if all are empty, as without any picture."""
        if self.kind == "tokens" and self.axes == 2 and set(map(type, values)) == {torch.Tensor}:
            return pad_sequence(list(values), True, self.pad_value, "left" if self.pad_left else "right")
        rows = [[piece for piece in pieces_of(value) if 0 not in piece.shape] for value in values]
        if not any(rows):
            return None
        if self.kind == "concatenated":
            rows = [[piece for row in rows for piece in row]]
        inner = self.axes - 1 - (self.kind != "concatenated")
        shapes = [[(1, *piece.shape)[-inner - 1 :] for piece in row] for row in rows]
        tail = [max(sizes) for sizes in zip(*(shape[1:] for row in shapes for shape in row), strict=True)]
        lengths = [sum(shape[0] for shape in row) for row in shapes]
        batch = buffers.empty((len(rows), max(lengths), *tail), next(filter(None, rows))[0].dtype)
        for target, pieces, own, length in zip(batch, rows, shapes, lengths, strict=True):
            self._fill(target, pieces, own, len(target) - length if self.pad_left else 0)
        return batch[0] if self.kind == "concatenated" else batch

    def _fill(self, row: torch.Tensor, pieces: list[Any], shapes: list[tuple[int, ...]], start: int) -> None:
        """Only the padding is filled, since pictures may take hundreds of megabytes."""
        row[:start] = self.pad_value
        for piece, shape in zip(pieces, shapes, strict=True):
            target, start = row[start : start + shape[0]], start + shape[0]
            for axis, size in enumerate(shape[1:], 1):
                if size < target.shape[axis]:
                    target.narrow(axis, size, target.shape[axis] - size).fill_(self.pad_value)
                    target = target.narrow(axis, 0, size)
            target = target if len(piece.shape) == len(shape) else target[0]
            piece.write(target) if isinstance(piece, DeferredTensor) else target.copy_(piece)
        row[start:] = self.pad_value


def pieces_of(value: Any) -> Sequence[Any]:
    """A row's values of one field."""
    return value if isinstance(value, Pieces) else () if value is ABSENT else (value,)


@dataclass(frozen=True)
class BatchLayout:
    """The `batch_layout` of a processor, or of all those of a dataset."""

    joins: Mapping[str, Join] = field(default_factory=dict)
    buckets: Mapping[str, list[Any]] = field(default_factory=dict)
    """The fields that number a bucket, each with what its numbers stand for. With `bucket_by`, no batch mixes two."""
    packing_refusal: str = ""
    """Why the model could not keep the samples of a packed row apart."""
    grid_merge_size: int = 0
    """If the model gives picture tokens positions on a grid: the patches along each side of a token."""

    def renamed(self, target: Callable[[str], str | None], inputs: Iterable[str] | None) -> "BatchLayout":
        """The layout of a stage that gets only these `inputs`, and whose `target` gives a result's key or None."""
        made = {key: join for key, join in self.joins.items() if not inputs or {*join.made_from} & {*inputs}}
        joins = {name: join for key, join in made.items() if (name := target(key))}
        return replace(self, joins=joins, buckets={name: n for key, n in self.buckets.items() if (name := target(key))})

    @classmethod
    def merged(cls, layouts: Iterable["BatchLayout"]) -> "BatchLayout":
        """The layout of batches that hold the samples of several datasets."""
        joins, buckets, refusal, merge_size = dict[str, Any](), dict[str, Any](), "", 0
        for layout in layouts:
            for known, more in ((joins, layout.joins), (buckets, layout.buckets)):
                for key, value in more.items():
                    if known.setdefault(key, value) != value:
                        raise ConfigError(f"two datasets that are loaded together batch {key!r} in different ways")
            refusal, merge_size = refusal or layout.packing_refusal, merge_size or layout.grid_merge_size
        return cls(joins, buckets, refusal, merge_size)

    @classmethod
    def of_stages(cls, layouts: Iterable["BatchLayout | None"]) -> "BatchLayout":
        """The layout of one pipeline. Of two stages that could make a field, the first uses up what it is made from."""
        whole = cls()
        for layout in filter(None, layouts):
            joins = {key: join for key, join in layout.joins.items() if key not in whole.joins}
            whole = cls.merged([whole, replace(layout, joins=joins)])
        return whole

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "BatchLayout":
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**stored, "joins": {key: Join(**join) for key, join in stored["joins"].items()}})
