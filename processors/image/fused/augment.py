"""torchvision's colour, blur, warping and erasing steps, as fused operations.

Each takes the same random numbers in the same order as torchvision's class, and then calls the functions that it calls.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from mmproc.core.errors import DataError
from mmproc.core.rng import SampleRng
from .compiling import Kernel
from .functional import Library
from .geometry import AnyImage, FusedOp

Range = tuple[float, float]


@dataclass(frozen=True)
class LibraryOp(FusedOp):
    """The base of operations that call torchvision's `functions`, for which we have kernels."""

    library: Library
    functions: ClassVar[tuple[str, ...]] = ()

    def kernels(self) -> Iterable[Kernel]:
        return self.library.kernels(self.functions)


@dataclass(frozen=True)
class Call(LibraryOp):
    """One function with fixed arguments."""

    name: str
    arguments: tuple[Any, ...] = ()

    def kernels(self) -> Iterable[Kernel]:
        return self.library.kernels([self.name])

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        self.library.call(image, self.name, *self.arguments)


@dataclass(frozen=True)
class Greyed(LibraryOp):
    """Grey, in as many channels as the picture had."""

    functions = ("rgb_to_grayscale",)

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        self.library.call(image, "rgb_to_grayscale", image.channels)


@dataclass(frozen=True)
class Rgb(LibraryOp):
    """Repeats a grey picture three times."""

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        if image.channels == 1:
            self.library.call(image, "rgb_to_grayscale", 3)


@dataclass(frozen=True)
class ColorJitter(LibraryOp):
    ranges: tuple[Range | None, ...]
    """For each of the `functions`."""
    random = True
    functions = ("adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue")

    def kernels(self) -> Iterable[Kernel]:
        return self.library.kernels([name for name, span in zip(self.functions, self.ranges, strict=True) if span])

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        order = rng.torch_permutation(4)
        factors = [span and rng.torch_uniform(*span) for span in self.ranges]
        for position in order:
            if factors[position] is not None:
                self.library.call(image, self.functions[position], factors[position])


@dataclass(frozen=True)
class PhotometricDistort(LibraryOp):
    ranges: tuple[Range, ...]
    """For each of the `functions`."""
    probability: float
    random, functions = True, ColorJitter.functions

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        factors = [rng.torch_uniform(*span) if rng.torch_uniform() < self.probability else None for span in self.ranges]
        order = (0, 1, 2, 3) if rng.torch_uniform() < 0.5 else (0, 2, 3, 1)
        channels = rng.torch_permutation(image.channels) if rng.torch_uniform() < self.probability else None
        for position in order:
            if factors[position] is not None:
                self.library.call(image, self.functions[position], factors[position])
        if channels:
            self.library.call(image, "permute_channels", channels)


@dataclass(frozen=True)
class GaussianBlur(LibraryOp):
    size: tuple[int, int]
    sigma: Range
    random, functions = True, ("gaussian_blur",)

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        self.library.call(image, "gaussian_blur", list(self.size), [rng.torch_uniform(*self.sigma)] * 2)


@dataclass(frozen=True)
class Warp(LibraryOp):
    options: dict[str, Any]
    """The function's keywords that are not drawn, such as `interpolation` and `fill`."""
    random = True

    def kernels(self) -> Iterable[Kernel]:
        return self.library.warp_kernels(self.options["interpolation"])


@dataclass(frozen=True)
class RandomRotation(Warp):
    degrees: Range

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        self.library.call(image, "rotate", rng.torch_uniform(*self.degrees), **self.options)


@dataclass(frozen=True)
class RandomAffine(Warp):
    degrees: Range
    translate: Range | None
    scale: Range | None
    shear: tuple[float, ...] | None

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        angle, shift, shear = rng.torch_uniform(*self.degrees), [0, 0], [0.0, 0.0]
        for axis, share in enumerate(self.translate or ()):
            most = float(share * (image.height if axis else image.width))
            shift[axis] = round(rng.torch_uniform(-most, most))
        scale = rng.torch_uniform(*self.scale) if self.scale else 1.0
        for axis in range(len(spans := self.shear or ()) // 2):
            shear[axis] = rng.torch_uniform(spans[2 * axis], spans[2 * axis + 1])
        self.library.call(image, "affine", angle, shift, scale, shear, **self.options)


@dataclass(frozen=True)
class Perspective(Warp):
    distortion: float

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        right, bottom = image.width - 1, image.height - 1
        across, down = int(self.distortion * (image.width // 2)), int(self.distortion * (image.height // 2))
        lefts, tops = (0, right - across, right - across, 0), (0, 0, bottom - down, bottom - down)
        moved = [[x + rng.torch_randint(across), y + rng.torch_randint(down)] for x, y in zip(lefts, tops, strict=True)]
        corners = [[0, 0], [right, 0], [right, bottom], [0, bottom]]
        self.library.call(image, "perspective", corners, moved, **self.options)


Patch = tuple[int, int, int, int, torch.Tensor]
"""A box's top, left, height and width, and the values that replace it."""


@dataclass(frozen=True)
class RandomErasing(FusedOp):
    """Its values need not be levels, so a fused run writes its `patch` over the finished tensor."""

    probability: float
    scale: Range
    log_ratio: Range
    value: tuple[float, ...] | None
    """None stands for noise."""
    random, needs = True, "nothing"

    def patch(self, channels: int, image: AnyImage, rng: SampleRng) -> Patch | None:
        if rng.torch_uniform() >= self.probability:
            return None
        if self.value is not None and len(self.value) not in (1, channels):
            raise DataError(f"RandomErasing has {len(self.value)} values, but the image has {channels} channels")
        for _ in range(10):
            area = image.height * image.width * rng.torch_uniform(*self.scale)
            aspect = rng.torch_log_uniform(*self.log_ratio)
            height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if height < image.height and width < image.width:
                if self.value is None:
                    values = torch.empty(channels, height, width, dtype=torch.float32).normal_(
                        generator=rng.torch_generator
                    )
                else:
                    values = torch.tensor(self.value)[:, None, None].expand(channels, 1, 1)
                top, left = rng.torch_randint(image.height - height), rng.torch_randint(image.width - width)
                return top, left, height, width, values
        return None

    def apply(self, image: AnyImage, rng: SampleRng) -> None:
        if patch := self.patch(image.channels, image, rng):
            Library(is_v2=True, on_tensor=True).call(image, "erase", *patch)
