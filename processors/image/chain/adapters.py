"""Adapters between calling conventions: dicts for processors, bare values for transforms, and typed tensors for v2."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import get_size

from mmproc.core.deferred import resolved
from mmproc.core.errors import DataError, ProcessorError
from mmproc.core.processor import trait
from mmproc.processors.image.values import array_to_image


class SampleDropped(ProcessorError):
    """A processor in a chain returned None. Our own chains catch this and drop the sample."""


class ProcessorTransform:
    """A `processor` as a transform of bare values, which it passes under `key`. `as_transform` makes one."""

    def __init__(self, processor: Any, key: str) -> None:
        self.processor = processor
        self.key = key

    def __call__(self, value: Any) -> Any:
        bare = trait(self.processor, "wants_bare_value")
        result = self.processor(value if bare else {self.key: value})
        if result is None:
            raise SampleDropped(f"{self} returned None, but a Compose cannot drop a sample")
        if not isinstance(result, Mapping):
            return result
        if self.key not in result:
            raise ProcessorError(f"{self} must return its result under {self.key!r}, not under {list(result)}")
        return result[self.key]

    def __repr__(self) -> str:
        return type(self.processor).__name__


def as_transform(processor: Any, key: str = "image") -> ProcessorTransform:
    """Wrap a processor so that it can be a step of a torchvision `Compose`.

    Args:
        processor: It is called on `{key: value}`, and the wrapper returns the bare result.
        key: The key under which the processor takes and returns the value.

    Example:
        >>> import torch
        >>> from torchvision.transforms import CenterCrop, Compose
        >>> transform = Compose([CenterCrop(4), as_transform(GrayScaleTo3Channels())])
        >>> transform(torch.zeros(1, 8, 8)).shape
        torch.Size([3, 4, 4])
    """
    return ProcessorTransform(processor, key)


class Wrapper:
    """The base of adapters that pass `step` its input in the form that it needs."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step = step

    def __call__(self, value: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.step)


def unwrapped(step: Any) -> Any:
    """Return the step inside a Wrapper, or else `step` itself."""
    return step.step if isinstance(step, Wrapper) else step


class OnImage(Wrapper):
    """Runs a step that does not support boxes or masks on the image alone."""

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        image = self.step(sample["image"])
        if _size(image) != _size(sample["image"]):
            raise ProcessorError(f"{self} changed the image's size, so its boxes and masks no longer fit")
        return sample | {"image": image}


def _size(image: Any) -> tuple[int, ...]:
    return (image.height, image.width) if isinstance(image, Image.Image) else tuple(image.shape[-2:])


@dataclass
class Targets:
    """Converts a sample's boxes, masks and labels to and from torchvision's `tv_tensors`."""

    keys: dict[str, str]
    """The sample's key for any of `boxes`, `masks` and `labels`."""
    box_format: str

    def wrap(self, image: Any, item: Mapping[str, Any]) -> dict[str, Any]:
        """Return the input for v2 steps: a dict of `image` and copies of the targets in `item`."""
        image = array_to_image(resolved(image))
        size = tuple(get_size(image))
        # The image goes first, because v2 treats only the first plain tensor as an image.
        sample = {"image": image} | {role: _copy(item[key]) for role, key in self.keys.items()}
        if (boxes := sample.get("boxes")) is not None:
            if boxes.numel() and (boxes.ndim != 2 or boxes.shape[1] != 4):
                raise DataError(f"{self.keys['boxes']!r} must have shape [n, 4], not {list(boxes.shape)}")
            boxes = boxes.reshape(-1, 4).float()
            sample["boxes"] = tv_tensors.BoundingBoxes(boxes, format=self.box_format, canvas_size=size)
        if (masks := sample.get("masks")) is not None:
            if masks.shape[-2:] != size:
                raise DataError(f"{self.keys['masks']!r} has shape {list(masks.shape)}, but the image has {list(size)}")
            sample["masks"] = tv_tensors.Mask(masks)
        if "labels" in sample and not sample["labels"].numel():
            sample["labels"] = sample["labels"].long()
        return sample

    def unwrap(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Return the v2 steps' result `sample` under the original keys, with the targets as plain tensors."""
        return {"image": sample["image"]} | {
            key: sample[role].as_subclass(torch.Tensor) for role, key in self.keys.items()
        }


def _copy(value: Any) -> torch.Tensor:
    return value.clone() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
