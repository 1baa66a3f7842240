"""Grey to three channels."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image

from ...core.errors import DataError
from ...core.processor import BaseProcessor, missing_key
from ...core.registry import registry


@registry.register_processor("GrayScale")
@registry.register_processor("GrayScaleTo3Channels")
class GrayScaleTo3Channels(BaseProcessor):
    """Repeats a one-channel image three times, and leaves others alone. It is bare or under `image`."""

    deterministic = thread_safe = True
    worth_caching = False
    reads = writes = ("image",)

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(item, Mapping):
            return self.transform(item)
        if "image" not in item:
            raise missing_key(["image"], item)
        return {"image": self.transform(item["image"])}

    def transform(self, image: Any) -> Any:
        if isinstance(image, Image.Image):
            return image.convert("RGB") if image.mode in ("1", "L") else image
        if not isinstance(image, torch.Tensor) or image.ndim < 3:
            found = (
                f"a tensor of shape {list(image.shape)}" if isinstance(image, torch.Tensor) else type(image).__name__
            )
            raise DataError(f"the image must be a [channels, height, width] tensor or a PIL image, not {found}")
        return torch.cat([image] * 3) if len(image) == 1 else image
