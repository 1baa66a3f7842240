"""Boxes and masks on a thumbnail."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_convert

from mmproc.core.errors import DataError
from mmproc.processors.arrays import as_boxes, as_tensor
from .field_roles import Boxes
from .pictures import SIDE, Box, Picture
from .text import counted

MAX_BOXES = 100
_MASK_COLOURS = np.array([[230, 159, 0], [86, 180, 233], [0, 158, 115], [240, 228, 66], [204, 121, 167], [213, 94, 0]])


def with_masks(image: Image.Image, value: Any) -> Image.Image | None:
    """A small copy of `image`, with the masks in `value` tinted and outlined. None unless they fit the picture."""
    try:
        masks = as_tensor(value, "masks").numpy(force=True)
    except DataError:
        return None
    if masks.shape[-2:] != image.size[::-1] or not masks.size:
        return None
    layers = masks.reshape(-1, *masks.shape[-2:])
    numbers = layers[0] if len(layers) == 1 else (layers.astype(bool).argmax(0) + 1) * layers.any(0)
    small = image.copy()
    small.thumbnail((SIDE, SIDE))
    numbers = np.asarray(Image.fromarray(numbers.astype(np.int32)).resize(small.size, Image.Resampling.NEAREST))
    pixels, inside = np.array(small), numbers != 0
    pixels[inside] = (pixels[inside] + _MASK_COLOURS[numbers[inside] % len(_MASK_COLOURS)]) // 2
    edges = (np.diff(numbers, axis=0, prepend=numbers[:1]) != 0) | (np.diff(numbers, prepend=numbers[:, :1]) != 0)
    pixels[edges] = 255
    return Image.fromarray(pixels)


class FoundBoxes(NamedTuple):
    """The boxes of one field as xyxy corners, with their labels and a note for the page."""

    corners: torch.Tensor
    labels: list[str]
    relative: bool
    note: str

    def draw_on(self, picture: Picture, width: float, height: float) -> None:
        """Add the boxes to the thumbnail `picture`. `width` and `height` are those of the full-size picture."""
        across, down = (1, 1) if self.relative else (width, height)
        corners = self.corners * torch.tensor([picture.width / across, picture.height / down] * 2)
        for box, label in zip(corners[:MAX_BOXES].tolist(), self.labels, strict=False):
            (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
            if np.isfinite(box).all() and any(box):  # Rows of zeros are padding.
                has_room = right - left >= 6 * len(label) + 4 and bottom - top >= 14
                picture.boxes.append(Box(left, top, right - left, bottom - top, label * has_room))


def locate_boxes(key: str, row: Mapping[str, Any], boxes: Boxes) -> FoundBoxes | None:
    """Read the field `key` of `row` as `boxes` describes it. None if it holds no boxes."""
    value, labels = row.get(key), row.get(boxes.labels or "")
    if boxes.part:
        value, labels = (value.get(boxes.part), value.get("labels")) if isinstance(value, Mapping) else (None, None)
    try:
        rows = as_boxes(value, key, more_columns=True).detach().cpu().as_subclass(torch.Tensor)
    except (DataError, IndexError):
        return None
    corners = box_convert(rows, boxes.format, "xyxy")
    relative = bool((corners <= 1.5).all()) if boxes.relative is None else boxes.relative
    labels = labels.tolist() if isinstance(labels, torch.Tensor | np.ndarray) else labels
    names = labels if isinstance(labels, list | tuple) and len(labels) == len(rows) else [""] * len(rows)
    count = counted(int(rows.any(1).sum()), "box", "boxes")
    note = f"{count} of {key}, {'assumed to be' if boxes.is_assumed else 'as'} {boxes.format}"
    note += " in fractions." if relative else " in pixels."
    note += f" The first {MAX_BOXES} are drawn." * (len(rows) > MAX_BOXES)
    return FoundBoxes(corners, [str(name)[:16] for name in names[:MAX_BOXES]], relative, note)
