"""Label maps: images whose pixels are class numbers, and must never become colours."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from mmproc.core.deferred import Deferred
from mmproc.core.errors import BadSample
from .decoding import ImageFile
from .pillow import label_map


def as_mask(value: Any) -> torch.Tensor:
    """An ImageFile, a PIL image, an array or nested lists as an int64 tensor."""
    if isinstance(value, ImageFile | Image.Image):
        value = value.as_mask() if isinstance(value, ImageFile) else label_map(value)
    values = np.asarray(value)
    if values.dtype.kind not in "biuf" or values.ndim < 2 or (values.dtype.kind == "f" and (values % 1 != 0).any()):
        raise BadSample(f"a mask must be rows of whole numbers, not {value!r:.60}", "bad mask")
    # Pillow stores the true of a 1-bit image as 255.
    return torch.from_numpy((values.view(np.uint8) != 0 if values.dtype == bool else values).astype(np.int64))


class MaskFile(Deferred):
    """A label map in a `file`, which is an image or an array, that has not been read."""

    __slots__ = ("file",)

    def __init__(self, file: Deferred) -> None:
        self.file = file

    def content_key(self) -> bytes | None:
        key = self.file.content_key()
        return key and key + b"mask"

    def resolve(self) -> torch.Tensor:
        return as_mask(self.file if isinstance(self.file, ImageFile) else self.file.resolve())
