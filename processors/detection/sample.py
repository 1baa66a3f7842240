"""An image and its target on their way through detection steps.

Boxes move at once. Pixels wait, so that decoding, geometry and normalising can happen in one pass at the end.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from mmproc.core.errors import BadSample, DataError, ProcessorError
from mmproc.core.images.decoding import ImageFile
from mmproc.core.rng import SampleRng
from mmproc.processors.arrays import as_boxes, as_tensor, normalized
from mmproc.processors.image.chain.own_steps import PILLOW_BILINEAR, by_short_side
from mmproc.processors.image.channels import grey_or_rgb
from mmproc.processors.image.fused.geometry import AnyImage
from mmproc.processors.image.fused.lazy_image import EagerImage, LazyPillowImage, open_file
from mmproc.processors.image.fused.output import LookupTable, PendingTensor
from mmproc.processors.image.values import accepted, array_to_image, suits_kernels

_PER_BOX = {"labels": torch.int64, "area": torch.float32, "iscrowd": torch.int64, "attributes": torch.int64}
"""The fields that have a row for each box, and their dtypes when they are empty lists."""


class DetectionSample:
    def __init__(self, image: Any, target: Any, seed: int | None = None) -> None:
        self.rng = SampleRng(seed)
        self._boxes_are_relative = False
        self.replace(image, target)

    def replace(self, image: Any, target: Any) -> None:
        image = array_to_image(accepted(image, protect=False))
        if isinstance(image, torch.Tensor) and image.ndim != 3:
            raise DataError(f"an image tensor must have shape [channels, height, width], not {list(image.shape)}")
        self._image: AnyImage = open_file(image) if isinstance(image, ImageFile) else EagerImage(image)
        self._pointwise: list[Callable[[Any], Any]] = []
        self.target = _own_copy(target)

    @property
    def size(self) -> tuple[int, int]:
        return self._image.height, self._image.width

    def image(self) -> Any:
        picture = self._image
        if isinstance(picture, EagerImage):
            return picture.value
        if not self._pointwise:
            return picture.to_image()
        return PendingTensor(picture, LookupTable.of(self._pointwise, picture.materialize().shape[2])).tensor()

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
        if isinstance(self._image, EagerImage):
            self._image = EagerImage(grey_or_rgb(self._image.value))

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
        return bool(self._pointwise) or isinstance(getattr(self._image, "value", None), torch.Tensor)

    def _use_kernels(self) -> None:
        """This is put off, since Pillow mirrors and crops in less time than it takes to get at its pixels."""
        value = getattr(self._image, "value", None)
        if isinstance(value, Image.Image) and suits_kernels(value):
            self._image = LazyPillowImage(value)

    def _map_pixels(self, step: Callable[[Any], Any]) -> None:
        if isinstance(self._image, EagerImage):
            self._image = EagerImage(step(self._image.value))
        else:
            self._pointwise.append(step)

    def _movable(self) -> AnyImage:
        """The image, ready for geometry. What follows to_tensor must work on floats, not on levels."""
        self._require_pixel_boxes()
        if self._pointwise:
            self._image, self._pointwise = EagerImage(self.image()), []
        return self._image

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
