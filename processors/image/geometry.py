"""torchvision's geometric steps, restated for a canvas.

The random ones make the same draws in the same order as torchvision, so a seed gives the same crop either way.
They take the generator to draw from, which is what lets them run in threads.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torchvision.transforms import v2

from ...core.errors import BadSample
from .canvas import Canvas, PlainCanvas, Resampling
from .dice import Dice
from .filters import BICUBIC, BILINEAR, NEAREST
from .steps import native_name

AnyCanvas = Canvas | PlainCanvas
_METHODS = {"nearest": NEAREST, "nearest-exact": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
_UnfitSize = partial(BadSample, cause="unfit image size")


class Geometry:
    random: ClassVar[bool] = False
    may_pad: ClassVar[bool] = False

    def apply(self, canvas: AnyCanvas, dice: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Resize(Geometry):
    size: tuple[int, ...]
    max_size: int | None
    how: Resampling

    def apply(self, canvas: AnyCanvas, dice: Dice) -> None:
        if len(self.size) == 2:
            canvas.resize(self.size, self.how)
            return
        height, width = canvas.height, canvas.width
        short, long = self.size[0], int(self.size[0] * max(height, width) / min(height, width))
        if self.max_size is not None and long > self.max_size:
            short, long = int(self.max_size * short / long), self.max_size
        if not short:
            raise _UnfitSize(f"a {width}×{height} image is too thin for Resize with max_size {self.max_size}")
        canvas.resize((long, short) if width <= height else (short, long), self.how)


@dataclass(frozen=True)
class CenterCrop(Geometry):
    size: tuple[int, ...]
    may_pad = True

    def apply(self, canvas: AnyCanvas, dice: Dice) -> None:
        height, width = self.size
        rows, columns = max(height - canvas.height, 0), max(width - canvas.width, 0)
        if rows or columns:
            canvas.pad(columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2)
        canvas.crop(round((canvas.height - height) / 2), round((canvas.width - width) / 2), height, width)


@dataclass(frozen=True)
class RandomCrop(Geometry):
    size: tuple[int, ...]
    padding: tuple[int, ...]
    """Left, top, right, bottom."""
    pad_if_needed: bool
    is_v2: bool
    random = may_pad = True

    def apply(self, canvas: AnyCanvas, dice: Dice) -> None:
        height, width = self.size
        left, top, right, bottom = self.padding
        rows = max(height - canvas.height - top - bottom, 0)
        columns = max(width - canvas.width - left - right, 0)
        if (rows or columns) and not self.pad_if_needed:
            raise _UnfitSize(
                f"RandomCrop of {width}×{height} is larger than the {canvas.width}×{canvas.height} image. "
                "Resize first, or set `pad_if_needed: true`."
            )
        if rows or columns or any(self.padding):
            canvas.pad(left + columns, top + rows, right + columns, bottom + rows)
        spare = canvas.height - height, canvas.width - width
        # v1 draws for both axes if either has room; v2 only for one that has.
        top, left = (dice.up_to(room) if (room if self.is_v2 else any(spare)) else 0 for room in spare)
        canvas.crop(top, left, height, width)


@dataclass(frozen=True)
class RandomResizedCrop(Geometry):
    size: tuple[int, ...]
    scale: tuple[float, ...]
    ratio: tuple[float, ...]
    log_ratio: tuple[float, ...]
    how: Resampling
    random = True

    def apply(self, canvas: AnyCanvas, dice: Dice) -> None:
        canvas.crop(*self._box(canvas.height, canvas.width, dice))
        canvas.resize((self.size[0], self.size[1]), self.how)

    def _box(self, full_height: int, full_width: int, dice: Dice) -> tuple[int, int, int, int]:
        for _ in range(10):
            area = full_height * full_width * dice.uniform(*self.scale)
            aspect = dice.log_uniform(*self.log_ratio)
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= full_height and 0 < width <= full_width:
                return dice.up_to(full_height - height), dice.up_to(full_width - width), height, width
        height, width = full_height, full_width
        if width / height < min(self.ratio):
            height = round(width / min(self.ratio))
        elif width / height > max(self.ratio):
            width = round(height * max(self.ratio))
        if not height or not width:
            raise _UnfitSize(f"a {full_width}×{full_height} image has no crop with a ratio in {self.ratio}")
        return (full_height - height) // 2, (full_width - width) // 2, height, width


@dataclass(frozen=True)
class Flip(Geometry):
    probability: float
    horizontal: bool
    random = True

    def apply(self, canvas: AnyCanvas, dice: Dice) -> None:
        if dice.uniform() < self.probability:
            canvas.mirror() if self.horizontal else canvas.turn_over()


def restate(step: Any, on_tensor: bool) -> Geometry | None:
    """The step as a Geometry, or None if it is another step or has settings that the kernels lack.

    Subclasses are other steps. `on_tensor` says that an earlier step has made a tensor of the image.
    """
    name, is_v2 = native_name(step), isinstance(step, v2.Transform)
    if name in ("RandomHorizontalFlip", "RandomVerticalFlip"):
        return Flip(torch.tensor(float(step.p)).item(), name == "RandomHorizontalFlip")
    if name == "CenterCrop":
        return CenterCrop(tuple(step.size))
    if name == "RandomCrop":
        padding = _sides(step.padding, is_v2)
        plain = min(padding) >= 0 and step.fill == 0 and step.padding_mode == "constant"
        return RandomCrop(tuple(step.size), padding, step.pad_if_needed, is_v2) if plain else None
    how = _resampling(step, is_v2, on_tensor) if name in ("Resize", "RandomResizedCrop") else None
    if how is None or step.size is None:
        return None
    if name == "RandomResizedCrop":
        log_ratio = tuple(torch.log(torch.tensor(step.ratio)).tolist())
        return RandomResizedCrop(tuple(step.size), tuple(step.scale), tuple(step.ratio), log_ratio, how)
    return Resize((step.size,) if isinstance(step.size, int) else tuple(step.size), step.max_size, how)


def _resampling(step: Any, is_v2: bool, on_tensor: bool) -> Resampling | None:
    name = getattr(step.interpolation, "value", step.interpolation)
    method = _METHODS.get(name, name if name in _METHODS.values() else None)
    # Only here does torch resize uint8 tensors with Pillow's method.
    if method is None or (on_tensor and not (is_v2 and step.antialias and method != NEAREST)):
        return None
    return Resampling(method, on_tensor, is_v2, step.interpolation, step.antialias)


def _sides(padding: Any, is_v2: bool) -> tuple[int, ...]:
    if is_v2 and padding:
        left, right, top, bottom = padding
        return left, top, right, bottom
    given = [padding or 0] if padding is None or isinstance(padding, int) else list(padding)
    return tuple(given * 4)[:4]
