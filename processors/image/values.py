"""The forms that an image arrives in, made into what a step takes."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmproc.core.errors import DataError
from mmproc.core.images.decoding import ImageFile


def accepted(value: Any, protect: bool) -> Any:
    """The input of a chain. With `protect` it is a copy, for steps that may work in place."""
    if isinstance(value, ImageFile):
        return value
    if isinstance(value, Image.Image | np.ndarray):
        return value.copy() if protect else value
    if isinstance(value, torch.Tensor):
        return value.clone() if protect else value
    if isinstance(value, str | bytes | os.PathLike):
        return ImageFile(os.fspath(value))
    raise DataError(f"the image must be a PIL image, a tensor, an array or a file, not {value!r:.80}")


def is_picture(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)))


def array_to_image(value: Any) -> Any:
    """Anything but an array stays as it is. torchvision's v2 steps would pass an array through untouched."""
    if not isinstance(value, np.ndarray):
        return value
    if not is_picture(value):
        raise DataError(
            f"an image array must be uint8 of shape [height, width] or [height, width, 1, 3 or 4], not {value.dtype} "
            f"{list(value.shape)}. Start the chain with ToTensor or ToImage to take other arrays."
        )
    return Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)


def suits_kernels(value: Image.Image | np.ndarray) -> bool:
    """Whether it is a grey or RGB picture with 8 bits a channel."""
    if isinstance(value, Image.Image):
        return value.mode in ("RGB", "L") and 0 not in value.size
    return is_picture(value) and value.size > 0 and value.shape[2:] != (4,)
