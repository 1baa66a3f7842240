"""Boxes, masks and their labels, in the form in which v2 steps move them along with the image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import get_size

from mmproc.core.deferred import resolved
from mmproc.core.errors import DataError
from mmproc.processors.image.values import array_to_image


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
