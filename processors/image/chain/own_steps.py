"""The steps of MMF's image processors that torchvision lacks. Each runs on its own, or as part of a fused pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torchvision.transforms import InterpolationMode

from mmproc.core.errors import BadSample, DataError
from mmproc.core.rng import SampleRng
from mmproc.processors.arrays import normalized
from mmproc.processors.image.channels import grey_or_rgb
from mmproc.processors.image.fused.filters import BILINEAR
from mmproc.processors.image.fused.geometry import AnyImage, FusedOp
from mmproc.processors.image.fused.lazy_image import EagerImage, Resampling
from mmproc.processors.image.values import array_to_image

PILLOW_BILINEAR = Resampling(
    method=BILINEAR, as_torch=False, is_v2=False, interpolation=InterpolationMode.BILINEAR, antialias=True
)


def by_short_side(
    height: int, width: int, wanted: int, max_size: int | None, make_whole: Callable[[float], int]
) -> tuple[int, int]:
    """MMF's size rule. The limit lowers the short side and the long one follows, so rounding up can exceed it."""
    short, long = sorted((height, width))
    if not short:
        raise BadSample(f"a {width}×{height} image cannot be resized", "unfit image size")
    if max_size is not None and long / short * wanted > max_size:
        wanted = max(make_whole(max_size * short / long), 1)
    other = int(wanted * long / short)
    return (other, wanted) if width < height else (wanted, other)


class OwnStep:
    """It leaves its input alone, and draws only if `random`."""

    random: Any = False

    def __call__(self, image: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class ResizeShortest(OwnStep, FusedOp):
    sizes: tuple[int, ...]
    max_size: int | None

    @property
    def random(self) -> bool:  # type: ignore[override]
        return len(self.sizes) > 1

    def apply(self, picture: AnyImage, rng: Any) -> None:
        size = rng.python.choice(self.sizes) if self.random else self.sizes[0]
        picture.resize(by_short_side(picture.height, picture.width, size, self.max_size, int), PILLOW_BILINEAR)

    def __call__(self, image: Any) -> Any:
        picture = EagerImage(array_to_image(image))
        self.apply(picture, SampleRng())
        return picture.value


@dataclass(frozen=True)
class GreyOrRGB(OwnStep, FusedOp):
    def apply(self, picture: AnyImage, rng: Any) -> None:
        """The pixels of a fused pass are grey or RGB already."""

    def __call__(self, image: Any) -> Image.Image:
        return grey_or_rgb(image)


@dataclass(frozen=True)
class NormalizeBGR255(OwnStep):
    mean: list[float]
    std: list[float]
    to_bgr255: bool

    def __call__(self, image: Any) -> torch.Tensor:
        if not (isinstance(image, torch.Tensor) and image.ndim == 3 and image.is_floating_point()):
            found = f"{image.dtype} {list(image.shape)}" if isinstance(image, torch.Tensor) else type(image).__name__
            raise DataError(
                f"NormalizeBGR255 needs a float [channels, height, width] tensor, not {found}. Put ToTensor before it."
            )
        image = image.flip(0).mul_(255) if self.to_bgr255 else image
        return normalized(image, self.mean, self.std, in_place=self.to_bgr255)


@dataclass(frozen=True)
class PadToSquare(OwnStep):
    size: int

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        height, width = image.shape[-2:]
        if max(height, width) > self.size:
            raise BadSample(f"the {width}×{height} image is larger than `pad_size`, {self.size}", "unfit image size")
        return torch.nn.functional.pad(image, (0, self.size - width, 0, self.size - height))
