"""The input of Faster R-CNN feature extractors."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from ...core.errors import ConfigError, DataError
from ...core.params import param
from ...core.processor import BaseProcessor
from ...core.registry import registry
from ..arrays import as_tensor, check_mean_std, value_of
from .channels import grey_or_rgb
from .decoding import ImageFile


@dataclass(frozen=True)
class FrcnnInput:
    min_size_test: int = param("The short side.", 800, minimum=1)
    max_size_test: int = param("Both sides shrink until the long one fits this.", 1333, minimum=1)
    format: Literal["BGR", "RGB"] = param("The order of the result's channels.", "BGR")


@dataclass(frozen=True)
class FrcnnModel:
    device: str = param("Where the work is done, and the images end up.", "cpu")
    pixel_mean: tuple[float, float, float] = param("In the result's channel order.", (102.9801, 115.9465, 122.7717))
    pixel_std: tuple[float, float, float] = param("In the result's channel order.", (1.0, 1.0, 1.0))

    def __post_init__(self) -> None:
        check_mean_std(self.pixel_mean, self.pixel_std, "pixel_std")
        try:
            torch.device(self.device)
        except RuntimeError as error:
            raise ConfigError(str(error), "device") from None


@registry.register_processor("frcnn_preprocess")
class FRCNNPreprocess(BaseProcessor):
    """Resizes and normalises `image`, and adds its `image_size` and `image_scale` (original over resized).

    Called on a bare picture or a list of them, it returns the tuple (images, sizes, scales), padded to the largest.
    A picture is a [height, width, 3] RGB tensor or array from 0 to 255, a PIL image or a file.
    """

    @dataclass
    class Params:
        input: FrcnnInput = param("`min_size_test`, `max_size_test` and `format`.", FrcnnInput())
        model: FrcnnModel = param("`device`, `pixel_mean` and `pixel_std`.", FrcnnModel())
        pad_value: float = param("What smaller pictures of a list are padded with.", 0.0)
        size_divisibility: int = param("Only 0, no rounding of the padded size, is supported.", 0, maximum=0)

    deterministic = thread_safe = True
    worth_caching = False
    reads = ("image",)
    writes = ("image", "image_size", "image_scale")

    def __call__(self, item: Any, single_image: bool = False, *args: Any, **kwargs: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(zip(self.writes, (part[0] for part in self._batch([value_of(item, "image")])), strict=True))
        pictures = item if isinstance(item, list | tuple) else [item]
        if not pictures or (single_image and len(pictures) > 1):
            raise DataError(f"expected {'one picture' if single_image else 'pictures'}, got a list of {len(pictures)}")
        parts = self._batch(pictures)
        return tuple(part[0] for part in parts) if single_image else parts

    def _batch(self, pictures: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        model = self.params.model
        originals = [_planes(picture).to(model.device) for picture in pictures]
        sizes = [self._size(*planes.shape[1:]) for planes in originals]
        images = torch.empty(len(sizes), 3, *map(max, zip(*sizes, strict=True)), device=model.device)
        mean, std = images.new_tensor([model.pixel_mean, model.pixel_std])[..., None, None]
        for image, planes, (height, width) in zip(images, originals, sizes, strict=True):
            planes = planes.flip(0) if self.params.input.format == "BGR" else planes
            resized = torch.nn.functional.interpolate(planes.float()[None], (height, width), mode="bilinear")[0]
            torch.sub(resized, mean, out=image[:, :height, :width]).div_(std)
            image[:, height:] = image[:, :, width:] = self.params.pad_value
        new_sizes = torch.tensor(sizes)
        return images, new_sizes, torch.tensor([planes.shape[1:] for planes in originals]) / new_sizes

    def _size(self, height: int, width: int) -> tuple[int, int]:
        short, most = self.params.input.min_size_test, self.params.input.max_size_test
        scale = short / min(height, width)
        sides = (short, scale * width) if height < width else (scale * height, short)
        shrink = min(most / max(sides), 1)
        return max(int(sides[0] * shrink + 0.5), 1), max(int(sides[1] * shrink + 0.5), 1)


def _planes(picture: Any) -> torch.Tensor:
    """[3, height, width]."""
    if isinstance(picture, str | bytes | os.PathLike):
        picture = ImageFile(os.fspath(picture)).pixels()
    elif isinstance(picture, Image.Image):
        picture = np.asarray(grey_or_rgb(picture).convert("RGB"))
    pixels = as_tensor(picture, "a picture")
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.numel():
        raise DataError(f"a picture must have shape [height, width, 3], not {list(pixels.shape)}")
    return pixels.detach().permute(2, 0, 1)
