"""Checking and converting the types in which an image can be given."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmproc.core.errors import DataError
from mmproc.core.images.decoding import ImageFile


def checked_image(value: Any, protect: bool) -> Any:
    """Check that `value` is an image, and wrap a path or bytes as an ImageFile.

    With `protect`, the result is a copy, for steps that may work in place.
    """
    if isinstance(value, ImageFile):
        return value
    if isinstance(value, Image.Image | np.ndarray):
        return value.copy() if protect else value
    if isinstance(value, torch.Tensor):
        return value.clone() if protect else value
    if isinstance(value, str | bytes | os.PathLike):
        return ImageFile(os.fspath(value))
    raise DataError(f"the image must be a PIL image, a tensor, an array or a file, not {value!r:.80}")


def _is_image_array(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)))


def array_to_image(value: Any) -> Any:
    """Convert `value` to a PIL image if it is an array, since torchvision's v2 steps would pass an array through."""
    if not isinstance(value, np.ndarray):
        return value
    if not _is_image_array(value):
        raise DataError(
            f"an image array must be uint8 of shape [height, width] or [height, width, 1, 3 or 4], not {value.dtype} "
            f"{list(value.shape)}. Start the chain with ToTensor or ToImage to take other arrays."
        )
    return Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)


def suits_kernels(value: Image.Image | np.ndarray) -> bool:
    """Whether `value` is a grey or RGB image with 8 bits a channel, which the fused kernels need."""
    if isinstance(value, Image.Image):
        return value.mode in ("RGB", "L") and 0 not in value.size
    return _is_image_array(value) and value.size > 0 and value.shape[2:] != (4,)
