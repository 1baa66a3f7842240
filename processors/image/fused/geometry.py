"""torchvision's geometric steps, as operations on a LazyImage.

The random ones use the same random numbers in the same order as torchvision, so a seed gives the same crop either way.
They take their generator as an argument, so they can run in threads.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from mmproc.core.rng import SampleRng
from mmproc.processors.arrays import size_error
from mmproc.processors.image.values import array_to_image
from .compiling import Kernel
from .kernels import resize
from .lazy_image import EagerImage, LazyImage, Resampling

AnyImage = LazyImage | EagerImage


class FusedOp:
    """A step on an image's uint8 pixels inside a fused run. Make it a frozen dataclass: its `repr` is a cache key."""

    random: ClassVar[bool] = False
    """It uses `rng`. It must then also work on an EagerImage, which holds tensors and PIL images of other modes."""
    needs: ClassVar[Literal["levels", "zero", "nothing"]] = "levels"
    """What earlier per-pixel steps must have left unchanged: all uint8 values, only 0 (for padding), or nothing.
    It matters because a run applies those steps last, as a lookup table."""

    def apply(self, image: AnyImage, rng: Any) -> None:
        """Change `image` in place, taking any random numbers from `rng`."""
        raise NotImplementedError

    def kernels(self) -> Iterable[Kernel]:
        """The kernels that it may use. They are compiled when its chain is built, and so not in each worker."""
        return ()

    def apply_eagerly(self, value: Any, rng: SampleRng | None) -> Any:
        """Return the result for `value`, a PIL image, tensor or array, using `rng` and torchvision's functions."""
        image = EagerImage(array_to_image(value))
        self.apply(image, rng)
        return image.value


@dataclass(frozen=True)
class Unchanged(FusedOp):
    needs = "nothing"

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        """Do nothing."""


@dataclass(frozen=True)
class Resize(FusedOp):
    """torchvision's Resize."""

    size: tuple[int, ...]
    max_size: int | None
    how: Resampling

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        if len(self.size) == 2:
            image.resize(self.size, self.how)
            return
        height, width = image.height, image.width
        short, long = self.size[0], int(self.size[0] * max(height, width) / min(height, width))
        if self.max_size is not None and long > self.max_size:
            short, long = int(self.max_size * short / long), self.max_size
        if not short:
            raise size_error(f"a {width}×{height} image is too thin for Resize with max_size {self.max_size}")
        image.resize((long, short) if width <= height else (short, long), self.how)

    def kernels(self) -> Iterable[Kernel]:
        return [resize]


@dataclass(frozen=True)
class CenterCrop(FusedOp):
    """torchvision's CenterCrop."""

    size: tuple[int, ...]
    needs = "zero"

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        height, width = self.size
        rows, columns = max(height - image.height, 0), max(width - image.width, 0)
        if rows or columns:
            image.pad(columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2)
        image.crop(round((image.height - height) / 2), round((image.width - width) / 2), height, width)


@dataclass(frozen=True)
class RandomCrop(FusedOp):
    """torchvision's RandomCrop, with zeros as padding."""

    size: tuple[int, ...]
    padding: tuple[int, ...]
    """Left, top, right, bottom."""
    pad_if_needed: bool
    is_v2: bool
    random, needs = True, "zero"

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        height, width = self.size
        left, top, right, bottom = self.padding
        rows = max(height - image.height - top - bottom, 0)
        columns = max(width - image.width - left - right, 0)
        if (rows or columns) and not self.pad_if_needed:
            raise size_error(
                f"RandomCrop of {width}×{height} is larger than the {image.width}×{image.height} image. "
                "Resize first, or set `pad_if_needed: true`."
            )
        if rows or columns or any(self.padding):
            image.pad(left + columns, top + rows, right + columns, bottom + rows)
        spare = image.height - height, image.width - width
        # v1 takes a random number for both axes if either has room. v2 takes one only for an axis that has.
        top, left = (rng.torch_randint(room) if (room if self.is_v2 else any(spare)) else 0 for room in spare)
        image.crop(top, left, height, width)


@dataclass(frozen=True)
class RandomResizedCrop(FusedOp):
    """torchvision's RandomResizedCrop."""

    size: tuple[int, ...]
    scale: tuple[float, ...]
    ratio: tuple[float, ...]
    log_ratio: tuple[float, ...]
    how: Resampling
    random = True

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        image.crop(*self._box(image.height, image.width, rng))
        image.resize((self.size[0], self.size[1]), self.how)

    def kernels(self) -> Iterable[Kernel]:
        return [resize]

    def _box(self, full_height: int, full_width: int, rng: SampleRng) -> tuple[int, int, int, int]:
        for _ in range(10):
            area = full_height * full_width * rng.torch_uniform(*self.scale)
            aspect = rng.torch_log_uniform(*self.log_ratio)
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= full_height and 0 < width <= full_width:
                return rng.torch_randint(full_height - height), rng.torch_randint(full_width - width), height, width
        height, width = full_height, full_width
        if width / height < min(self.ratio):
            height = round(width / min(self.ratio))
        elif width / height > max(self.ratio):
            width = round(height * max(self.ratio))
        if not height or not width:
            raise size_error(f"a {full_width}×{full_height} image has no crop with a ratio in {self.ratio}")
        return (full_height - height) // 2, (full_width - width) // 2, height, width


@dataclass(frozen=True)
class Flip(FusedOp):
    """torchvision's RandomHorizontalFlip or RandomVerticalFlip."""

    probability: float
    horizontal: bool
    random, needs = True, "nothing"

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        if rng.torch_uniform() < self.probability:
            image.mirror() if self.horizontal else image.flip_vertically()
