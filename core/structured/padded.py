"""One tensor per example, of any size, padded on every axis."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from mmproc.core.errors import DataError
from .field import Field, check_settings
from .links import Links
from .place import Place
from .tensors import Number, able_to_hold, alike, as_tensors, mask_of, padded_rows, room_for, whole_numbers


class Padded(Field):
    """A tensor whose axes may all differ between examples. In a batch, `values` is [B, ...], padded at their ends."""

    _setting_names = ("pad_value", "dtype")

    shapes: torch.Tensor
    """[B, rank]: each example's own shape."""

    def __init__(self, values: Any, pad_value: Number = 0, *, dtype: torch.dtype | None = None) -> None:
        self.values, self.pad_value, self.dtype = values, pad_value, dtype
        check_settings(self)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def batch_size(self) -> int:
        self._require_batch()
        return len(self.shapes)

    @property
    def lengths(self) -> torch.Tensor:
        """[B]: each example's size along its first axis."""
        return self.shapes[:, 0]

    @property
    def mask(self) -> torch.Tensor:
        """Of the shape of `values`: true where it is real."""
        return self.mask_along(*range(1, self.shapes.shape[1] + 1))

    def mask_along(self, *axes: int) -> torch.Tensor:
        """The mask of the batch axis and these axes of `values`: `mask_along(-2, -1)` is [B, H, W] for images."""
        self._require_batch()
        rank = self.values.ndim
        mask = self.shapes.new_ones(len(self.shapes), dtype=torch.bool)
        for axis in axes:
            if not 0 < abs(axis) < rank:
                raise DataError(f"the padded axes of `values` are 1 to {rank - 1}, or -{rank - 1} to -1; got {axis}")
            size = self.values.shape[axis]
            along = mask_of(self.shapes[:, axis % rank - 1], size)
            mask = mask[..., None] & along.view(len(along), *[1] * (mask.ndim - 1), size)
        return mask

    def to_nested(self, layout: torch.layout = torch.jagged) -> torch.Tensor:
        """A nested tensor. torch's jagged layout lets one axis differ; `torch.strided` lets all."""
        return torch.nested.as_nested_tensor([example.values for example in self.uncollate()], layout=layout)

    def _merge(self, examples: list[Self], place: Place, links: Links) -> None:
        given = [example.values for example in examples]
        tensors = able_to_hold(
            self.pad_value, as_tensors(given, place, self.dtype), None if self.dtype else given, place
        )
        tensors, shapes = alike(tensors, place, len, "Padding cannot add an axis.")
        if not shapes[0]:
            raise place.fault(0, "has a single number, which has no axis to pad")
        if len({shape[1:] for shape in set(shapes)}) == 1:
            self.values = padded_rows(tensors, [shape[0] for shape in shapes], self.pad_value)
        else:
            self.values = self._padded_on_all_axes(tensors, shapes)
        sizes = [size for shape in shapes for size in shape]  # NumPy reads a flat list much faster.
        self.shapes = whole_numbers(sizes, self.values.device).view(len(shapes), -1)

    def _padded_on_all_axes(self, tensors: list[torch.Tensor], shapes: list[torch.Size]) -> torch.Tensor:
        whole = (len(shapes), *map(max, zip(*shapes, strict=True)))
        room = room_for(tensors, whole)
        values = (tensors[0].new_empty(whole) if room is None else room).fill_(self.pad_value)
        for position, tensor in enumerate(tensors):
            values[_corner(position, tensor.shape)] = tensor
        return values

    def _split(self) -> list[dict[str, Any]]:
        return [{"values": self.values[_corner(i, shape)]} for i, shape in enumerate(self.shapes.tolist())]

    def _by_example(self) -> dict[str, Any]:
        return {"values": self.values, "shapes": self.shapes, "mask": self.mask}


def _corner(position: int, shape: Sequence[int]) -> tuple[int | slice, ...]:
    return (position, *(slice(size) for size in shape))
