"""Thumbnails of pictures and clips, and the boxes and masks on them."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_convert

from mmproc.core.errors import DataError
from mmproc.processors.arrays import as_boxes, as_tensor

from .colours import Colours, colours_of
from .meanings import Boxes
from .text import counted

SIDE = 224
FRAMES = 4
MOST_BOXES = 100
_LEAST_GUESSED_SIDE = 8
_MASK_COLOURS = np.array([[230, 159, 0], [86, 180, 233], [0, 158, 115], [240, 228, 66], [204, 121, 167], [213, 94, 0]])


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    label: str


@dataclass
class Picture:
    source: str
    """A data URL. Empty where there is nothing but boxes to show."""
    width: int
    height: int
    is_enlarged: bool = False
    boxes: list[Box] = field(default_factory=list)


class Frames(NamedTuple):
    images: list[Image.Image]
    notes: list[str]


def frames_of(value: Any, colours: Colours | None) -> Frames | None:
    """A picture, or a few frames of a clip, as one would see them. None for any other value."""
    if isinstance(value, Image.Image):
        if value.mode not in ("F", "I", "I;16"):
            return Frames([value.convert("RGB")], []) if all(value.size) else None
        value, colours = np.asarray(value, np.float32)[None], None
    if not isinstance(value, torch.Tensor | np.ndarray) or (planes := _planes(value, colours is not None)) is None:
        return None
    notes = []
    if len(planes) > 1:
        chosen = np.unique(np.linspace(0, len(planes) - 1, FRAMES).round().astype(int)).tolist()
        notes.append(f"Frames {', '.join(map(str, chosen))} of {len(planes):,}.")
        planes = planes[chosen]
    levels, note = _levels(planes, colours or colours_of(planes))
    pixels = levels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous().numpy()
    return Frames(list(map(Image.fromarray, pixels)), [*notes, note] if note else notes)


def _planes(value: torch.Tensor | np.ndarray, is_picture: bool) -> torch.Tensor | None:
    """[frames, channels, height, width]. Unless a stage took it for a picture, it has to look much like one."""
    if value.ndim not in (2, 3, 4) or 0 in value.shape:
        return None
    try:
        tensor = as_tensor(value, "a picture").detach().cpu().as_subclass(torch.Tensor)
    except DataError:
        return None
    if tensor.is_complex() or tensor.layout != torch.strided:
        return None
    if tensor.ndim == 2:
        return tensor[None, None] if is_picture and tensor.dtype == torch.uint8 else None
    orders = [(1, 0, 2, 3), (0, 1, 2, 3), (0, 3, 1, 2)] if tensor.ndim == 4 else [(0, 1, 2, 3), (0, 3, 1, 2)]
    layouts = [(tensor if tensor.ndim == 4 else tensor[None]).permute(order) for order in orders]
    # Of the layouts that fit, the one with the largest frames: a clip may have three frames as well as three channels.
    fitting = [planes for planes in layouts if planes.shape[1] in (1, 3)]
    best = max(fitting, key=lambda planes: (min(planes.shape[2:]), planes.shape[1]), default=None)
    return best if best is not None and (is_picture or min(best.shape[2:]) >= _LEAST_GUESSED_SIDE) else None


def _levels(planes: torch.Tensor, colours: Colours) -> tuple[torch.Tensor, str]:
    if planes.dtype == torch.uint8:
        return planes, ""
    if planes.dtype == torch.bool:
        return planes.byte() * 255, "White is true."
    if not planes.is_floating_point() or {len(colours.scale), len(colours.shift)} - {1, planes.shape[1]}:
        colours = Colours(doubt="it is not known how the values were scaled")
    values = _undone(planes, colours)
    done = ["normalisation undone"] * colours.is_normalised + ["BGR shown as RGB"] * colours.bgr
    finite = values[values.isfinite()] if colours.doubt else values[:0]
    if finite.numel() and not _lies_in_range(finite):
        low, high = finite.aminmax()
        values = (values - low) / (high - low)
        done.append(f"range stretched, since {colours.doubt}")
    elif colours.doubt:
        done.append(f"read as 0 to 1, though {colours.doubt}")
    note = "; ".join(done)
    return values.nan_to_num(0).clamp(0, 1).mul(255).round().byte(), note and f"{note[0].upper()}{note[1:]}."


def _undone(planes: torch.Tensor, colours: Colours) -> torch.Tensor:
    scale, shift = (torch.tensor(part, dtype=torch.float32).view(-1, 1, 1) for part in (colours.scale, colours.shift))
    values = planes.float() * scale + shift
    return values.flip(1) if colours.bgr else values


def _lies_in_range(values: torch.Tensor) -> bool:
    """Resampling may overshoot a little."""
    return bool(values.min() >= -0.02 and values.max() <= 1.02)


def could_have(value: Any, colours: Colours) -> bool:
    """Whether undoing these colours makes a picture of the value."""
    planes = _planes(value, False) if isinstance(value, torch.Tensor) and value.is_floating_point() else None
    fits = planes is not None and {len(colours.scale), len(colours.shift)} <= {1, planes.shape[1]}
    return planes is not None and fits and _lies_in_range(_undone(planes, colours))


def shown_size(width: float, height: float, side: int = SIDE) -> tuple[int, int]:
    zoom = side / max(width, height)
    return max(round(width * zoom), 1), max(round(height * zoom), 1)


def thumbnail(image: Image.Image, masks: Any = None, side: int = SIDE) -> Picture:
    size = shown_size(*image.size, side)
    is_enlarged = max(image.size) <= side // 2
    small = image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3) if max(image.size) > side else image
    if masks is not None:
        small = _with_masks(small, masks)
    # Where single pixels can be told apart, they have to be the right ones.
    kind = "png" if is_enlarged else "jpeg"
    small.save(stream := io.BytesIO(), kind, quality=80, subsampling=0, optimize=True, icc_profile=None)
    return Picture(f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}", *size, is_enlarged)


def mask_numbers(value: Any, image: Image.Image) -> np.ndarray | None:
    """[height, width]: 0 outside every mask. None unless the masks fit the picture."""
    try:
        masks = as_tensor(value, "masks").numpy(force=True)
    except DataError:
        return None
    if masks.shape[-2:] != image.size[::-1] or not masks.size:
        return None
    layers = masks.reshape(-1, *masks.shape[-2:])
    numbers = layers[0] if len(layers) == 1 else (layers.astype(bool).argmax(0) + 1) * layers.any(0)
    return np.asarray(numbers, np.int32)


def _with_masks(image: Image.Image, numbers: np.ndarray) -> Image.Image:
    """Tinted and outlined."""
    numbers = np.asarray(Image.fromarray(numbers).resize(image.size, Image.Resampling.NEAREST))
    pixels, inside = np.array(image), numbers != 0
    pixels[inside] = (pixels[inside] + _MASK_COLOURS[numbers[inside] % len(_MASK_COLOURS)]) // 2
    edges = (np.diff(numbers, axis=0, prepend=numbers[:1]) != 0) | (np.diff(numbers, prepend=numbers[:, :1]) != 0)
    pixels[edges] = 255
    return Image.fromarray(pixels)


class Located(NamedTuple):
    """Boxes as corners."""

    corners: torch.Tensor
    labels: list[str]
    relative: bool
    note: str

    def draw_on(self, picture: Picture, width: float, height: float) -> None:
        """`width` and `height` are those of the picture that the pixels refer to."""
        across, down = (1, 1) if self.relative else (width, height)
        corners = self.corners * torch.tensor([picture.width / across, picture.height / down] * 2)
        for box, label in zip(corners[:MOST_BOXES].tolist(), self.labels, strict=False):
            (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
            if np.isfinite(box).all() and any(box):  # Rows of zeros are padding.
                picture.boxes.append(Box(left, top, right - left, bottom - top, label))


def located(key: str, row: Mapping[str, Any], boxes: Boxes) -> Located | None:
    """None if the field does not hold boxes after all."""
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
    note += f" The first {MOST_BOXES} are drawn." * (len(rows) > MOST_BOXES)
    return Located(corners, [str(name)[:16] for name in names[:MOST_BOXES]], relative, note)
