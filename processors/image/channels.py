"""Colour models: grey to three channels, and the others to RGB."""

from typing import Any

import torch
from PIL import Image

from mmproc.core.errors import DataError
from mmproc.core.images.decoding import DecodeParams, upright_rgb
from mmproc.core.processor import registry
from mmproc.processors.arrays import ValueProcessor
from .values import array_to_image


def grey_or_rgb(image: Any) -> Image.Image:
    """Return `image` as a grey or RGB PIL image. Other modes become RGB, as they do when a file is decoded."""
    image = array_to_image(image)
    if not isinstance(image, Image.Image):
        raise DataError(f"the image must be a PIL image, an array or a file, not {type(image).__name__}")
    return image if image.mode in ("L", "RGB") else upright_rgb(image, DecodeParams(orientation=False))


@registry.register_processor("GrayScale")
@registry.register_processor("GrayScaleTo3Channels")
class GrayScaleTo3Channels(ValueProcessor):
    """Repeats a one-channel image three times, and leaves others alone. It is bare or under `image`."""

    key = "image"

    def transform(self, image: Any) -> Any:
        """Return `image`, a PIL image or a [channels, height, width] tensor, with one channel repeated to three."""
        if isinstance(image, Image.Image):
            return image.convert("RGB") if image.mode in ("1", "L") else image
        is_tensor = isinstance(image, torch.Tensor)
        if not is_tensor or image.ndim < 3:
            found = f"a tensor of shape {list(image.shape)}" if is_tensor else type(image).__name__
            raise DataError(f"the image must be a [channels, height, width] tensor or a PIL image, not {found}")
        return torch.cat([image] * 3) if len(image) == 1 else image
