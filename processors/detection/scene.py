"""An image and its target on their way through detection steps.

Boxes move at once. Pixels wait, so that decoding, geometry and normalising can happen in one pass at the end.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from ...core.errors import BadSample, DataError, ProcessorError
from ..arrays import as_boxes, as_tensor, normalized
from ..image.canvas import PillowCanvas, PlainCanvas
from ..image.channels import grey_or_rgb
from ..image.decoding import ImageFile
from ..image.dice import Dice
from ..image.fused import Table, Unwritten, open_file
from ..image.geometry import AnyCanvas
from ..image.own_steps import PILLOW_BILINEAR, by_short_side
from ..image.values import accepted, array_to_image, suits_kernels

_PER_BOX = {"labels": torch.int64, "area": torch.float32, "iscrowd": torch.int64, "attributes": torch.int64}
"""The fields that have a row for each box, and their dtypes when they are empty lists."""


class Scene:
    def __init__(self, image: Any, target: Any, seed: int | None = None) -> None:
        self.dice = Dice()
        if seed is not None:
            self.dice.seed(seed)
        self._boxes_are_relative = False
        self.replace(image, target)

    def replace(self, image: Any, target: Any) -> None:
        image = array_to_image(accepted(image, protect=False))
        if isinstance(image, torch.Tensor) and image.ndim != 3:
            raise DataError(f"an image tensor must have shape [channels, height, width], not {list(image.shape)}")
        self._canvas: AnyCanvas = open_file(image) if isinstance(image, ImageFile) else PlainCanvas(image)
        self._pointwise: list[Callable[[Any], Any]] = []
        self.target = _own_copy(target)

    @property
    def size(self) -> tuple[int, int]:
        return self._canvas.height, self._canvas.width

    def image(self) -> Any:
        canvas = self._canvas
        if isinstance(canvas, PlainCanvas):
            return canvas.value
        if not self._pointwise:
            return canvas.to_image()
        return Unwritten(canvas, Table.of(self._pointwise, canvas.settle().shape[2])).tensor()

    def mirror(self) -> None:
        self._movable().mirror()
        if (boxes := self._field("boxes")) is not None:
            self.target["boxes"] = boxes = boxes[:, [2, 1, 0, 3]]
            boxes[:, ::2] = self.size[1] - boxes[:, ::2]

    def resize_short_side(self, size: int, max_size: int | None) -> None:
        self.resize(*by_short_side(*self.size, size, max_size, round))

    def resize(self, height: int, width: int) -> None:
        old_height, old_width = self.size
        self._use_kernels()
        self._movable().resize((height, width), PILLOW_BILINEAR)
        across, down = width / old_width, height / old_height
        if (boxes := self._field("boxes")) is not None:
            self.target["boxes"] = boxes * boxes.new_tensor([across, down] * 2)
        if (area := self._field("area")) is not None:
            self.target["area"] = area * (across * down)
        self._note_size()

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._movable().crop(top, left, height, width)
        self._note_size()
        if (boxes := self._field("boxes")) is None:
            return
        boxes = (boxes - boxes.new_tensor([left, top] * 2)).minimum(boxes.new_tensor([width, height] * 2)).clamp_(min=0)
        sides = boxes[:, 2:] - boxes[:, :2]
        self.target.update(boxes=boxes, area=sides.prod(1))
        kept = (sides > 0).all(1)
        self.target.update({key: self.target[key][kept] for key in ("boxes", *_PER_BOX) if key in self.target})

    def to_grey_or_rgb(self) -> None:
        if isinstance(self._canvas, PlainCanvas):
            self._canvas = PlainCanvas(grey_or_rgb(self._canvas.value))

    def to_tensor(self) -> None:
        if self._is_tensor():
            raise DataError("the image is a tensor already; detection_to_tensor takes a PIL image, an array or a file")
        self._use_kernels()
        self._map_pixels(to_tensor)

    def normalize(self, mean: list[float], std: list[float]) -> None:
        if not self._is_tensor():
            raise DataError("detection_normalize needs a tensor. Put detection_to_tensor before it.")
        self._require_pixel_boxes()
        self._map_pixels(partial(normalized, mean=mean, std=std))
        if (boxes := self._field("boxes")) is not None:
            first, last = boxes[:, :2], boxes[:, 2:]
            centred = torch.cat([(first + last) / 2, last - first], 1)
            self.target["boxes"] = centred / boxes.new_tensor(self.size[::-1] * 2)
            self._boxes_are_relative = True

    def _field(self, key: str) -> torch.Tensor | None:
        return None if self.target is None else self.target.get(key)

    def _note_size(self) -> None:
        if self.target is not None:
            self.target["size"] = torch.tensor(self.size)

    def _is_tensor(self) -> bool:
        return bool(self._pointwise) or isinstance(getattr(self._canvas, "value", None), torch.Tensor)

    def _use_kernels(self) -> None:
        """Not from the start, since Pillow mirrors and crops in less time than it takes to get at its pixels."""
        value = getattr(self._canvas, "value", None)
        if isinstance(value, Image.Image) and suits_kernels(value):
            self._canvas = PillowCanvas(value)

    def _map_pixels(self, step: Callable[[Any], Any]) -> None:
        if isinstance(self._canvas, PlainCanvas):
            self._canvas = PlainCanvas(step(self._canvas.value))
        else:
            self._pointwise.append(step)

    def _movable(self) -> AnyCanvas:
        """The canvas, ready for geometry. What follows to_tensor must work on floats, not on levels."""
        self._require_pixel_boxes()
        if self._pointwise:
            self._canvas, self._pointwise = PlainCanvas(self.image()), []
        return self._canvas

    def _require_pixel_boxes(self) -> None:
        if self._boxes_are_relative:
            raise ProcessorError("detection_normalize must come last, since the boxes are no longer corners in pixels")


def _own_copy(target: Any) -> Any:
    """A new dict, in which the boxes and their fields are tensors. Those may be shared, so none is changed."""
    if target is None:
        return None
    if not isinstance(target, Mapping):
        raise DataError(f"the target must be a dict with `boxes`, or None, not {type(target).__name__}")
    target = target.copy() if isinstance(target, dict) else dict(target)
    if "boxes" in target:
        target["boxes"] = as_boxes(target["boxes"], "the target's `boxes`")
    for key, dtype in _PER_BOX.items():
        if key not in target:
            continue
        values = as_tensor(target[key], f"the target's `{key}`")
        # Whole areas and empty lists would otherwise get a dtype that differs from sample to sample.
        is_untyped = key == "area" or (isinstance(target[key], list | tuple) and not values.numel())
        target[key] = values.to(dtype) if is_untyped else values
        if "boxes" in target and values.shape[:1] != target["boxes"].shape[:1]:
            raise BadSample(
                f"the target has {len(target['boxes'])} boxes, but `{key}` has shape {list(values.shape)}",
                "malformed boxes",
            )
    return target
