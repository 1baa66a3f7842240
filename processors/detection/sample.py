"""An image and its target, as detection steps see them.

Boxes are updated at once. Work on pixels is deferred, so that decoding, geometry and normalising run in one pass.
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
from mmproc.processors.image.fused import kernels
from mmproc.processors.image.fused.compiling import compile_now
from mmproc.processors.image.fused.geometry import AnyImage
from mmproc.processors.image.fused.lazy_image import EagerImage, LazyPillowImage, open_file
from mmproc.processors.image.fused.output import LookupTable, PendingTensor
from mmproc.processors.image.values import array_to_image, checked_image, grey_or_rgb, suits_kernels

_PER_BOX = {"labels": torch.int64, "area": torch.float32, "iscrowd": torch.int64, "attributes": torch.int64}
"""The fields that have a row for each box, and their dtypes when they are empty lists."""


def compile_kernels() -> None:
    """Compile them now, so that forked workers need not."""
    compile_now([kernels.resize, kernels.WRITE_PLANES[4]])


class DetectionSample:
    """An image and its target, which detection steps change in place.

    Args:
        image: A PIL image, an array, a [channels, height, width] tensor or a file.
        target: A dict with `boxes` as x1, y1, x2, y2 in pixels, or None. It is copied.
        seed: Seeds `rng`. With None, the steps use the global generators.
    """

    def __init__(self, image: Any, target: Any, seed: int | None = None) -> None:
        self.rng = SampleRng(seed)
        self._boxes_are_relative = False
        self.replace(image, target)

    def replace(self, image: Any, target: Any) -> None:
        """Continue with this `image` and `target`, and discard any deferred work."""
        image = array_to_image(checked_image(image, protect=False))
        if isinstance(image, torch.Tensor) and image.ndim != 3:
            raise DataError(f"an image tensor must have shape [channels, height, width], not {list(image.shape)}")
        self._image: AnyImage = open_file(image) if isinstance(image, ImageFile) else EagerImage(image)
        self._pointwise: list[Callable[[Any], Any]] = []
        self.target = _copy_target(target)

    @property
    def size(self) -> tuple[int, int]:
        """The image's current height and width."""
        return self._image.height, self._image.width

    def image(self) -> Any:
        """Do the deferred work, and return the image as a PIL image or a tensor."""
        image = self._image
        if isinstance(image, EagerImage):
            return image.value
        if not self._pointwise:
            return image.to_image()
        return PendingTensor(image, LookupTable.of(self._pointwise, image.channels)).tensor()

    def mirror(self) -> None:
        """Flip the image and the boxes horizontally."""
        self._image_for_geometry().mirror()
        if (boxes := self._field("boxes")) is not None:
            self.target["boxes"] = boxes = boxes[:, [2, 1, 0, 3]]
            boxes[:, ::2] = self.size[1] - boxes[:, ::2]

    def resize_short_side(self, size: int, max_size: int | None) -> None:
        """Resize so that the short side is `size`, or less if the long side would exceed `max_size`."""
        self.resize(*by_short_side(*self.size, size, max_size, round))

    def resize(self, height: int, width: int) -> None:
        """Resize the image to `height` and `width`, and scale the boxes and areas."""
        old_height, old_width = self.size
        self._use_kernels()
        self._image_for_geometry().resize((height, width), PILLOW_BILINEAR)
        x_scale, y_scale = width / old_width, height / old_height
        if (boxes := self._field("boxes")) is not None:
            self.target["boxes"] = boxes * boxes.new_tensor([x_scale, y_scale] * 2)
        if (area := self._field("area")) is not None:
            self.target["area"] = area * (x_scale * y_scale)
        self._store_size()

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        """Crop to `height` and `width` from `top` and `left`. Boxes are clipped, and those outside are dropped."""
        self._image_for_geometry().crop(top, left, height, width)
        self._store_size()
        if (boxes := self._field("boxes")) is None:
            return
        boxes = (boxes - boxes.new_tensor([left, top] * 2)).minimum(boxes.new_tensor([width, height] * 2)).clamp_(min=0)
        sides = boxes[:, 2:] - boxes[:, :2]
        self.target.update(boxes=boxes, area=sides.prod(1))
        kept = (sides > 0).all(1)
        self.target.update({key: self.target[key][kept] for key in ("boxes", *_PER_BOX) if key in self.target})

    def to_grey_or_rgb(self) -> None:
        """Convert an image of any other colour mode to RGB."""
        if isinstance(self._image, EagerImage):
            self._image = EagerImage(grey_or_rgb(self._image.value))

    def to_tensor(self) -> None:
        """Convert the image to a float tensor from 0 to 1."""
        if self._is_tensor():
            raise DataError("the image is a tensor already; detection_to_tensor takes a PIL image, an array or a file")
        self._use_kernels()
        self._map_pixels(to_tensor)

    def normalize(self, mean: list[float], std: list[float]) -> None:
        """Normalise the image by `mean` and `std`, and convert the boxes to relative centres and sizes."""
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

    def _store_size(self) -> None:
        if self.target is not None:
            self.target["size"] = torch.tensor(self.size)

    def _is_tensor(self) -> bool:
        return bool(self._pointwise) or isinstance(getattr(self._image, "value", None), torch.Tensor)

    def _use_kernels(self) -> None:
        """Switch a PIL image to the fused kernels. Until then Pillow flips and crops it, faster than copying it out."""
        value = getattr(self._image, "value", None)
        if isinstance(value, Image.Image) and suits_kernels(value):
            self._image = LazyPillowImage(value)

    def _map_pixels(self, step: Callable[[Any], Any]) -> None:
        if isinstance(self._image, EagerImage):
            self._image = EagerImage(step(self._image.value))
        else:
            self._pointwise.append(step)

    def _image_for_geometry(self) -> AnyImage:
        """Return the image to crop, flip or resize. After `to_tensor`, that must happen on floats, not on uint8."""
        self._require_pixel_boxes()
        if self._pointwise:
            self._image, self._pointwise = EagerImage(self.image()), []
        return self._image

    def _require_pixel_boxes(self) -> None:
        if self._boxes_are_relative:
            raise ProcessorError("detection_normalize must come last, since the boxes are no longer corners in pixels")


def _copy_target(target: Any) -> Any:
    """Copy the dict, with the boxes and their fields as tensors. The tensors may be shared, so never change them."""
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
        # Integer areas and empty lists would otherwise get a dtype that differs from sample to sample.
        is_untyped = key == "area" or (isinstance(target[key], list | tuple) and not values.numel())
        target[key] = values.to(dtype) if is_untyped else values
        if "boxes" in target and values.shape[:1] != target["boxes"].shape[:1]:
            raise BadSample(
                f"the target has {len(target['boxes'])} boxes, but `{key}` has shape {list(values.shape)}",
                "malformed boxes",
            )
    return target
