"""A step that runs as it is."""

from typing import Any

import numpy as np
from PIL import Image

from ...core.chunk import resolved
from ...core.errors import DataError
from ...core.processor import claim
from ...core.registry import is_built_in
from .adapters import ProcessorTransform, unwrapped
from .own_steps import OwnStep
from .steps import native_name
from .values import array_to_image

_DETERMINISTIC = {
    *("CenterCrop", "FiveCrop", "TenCrop", "Pad", "Resize"),
    *("Grayscale", "Identity", "LinearTransformation", "Normalize", "RGB"),
    *("ConvertImageDtype", "PILToTensor", "ToDtype", "ToImage", "ToPILImage", "ToPureTensor", "ToTensor"),
    *("ClampBoundingBoxes", "ConvertBoundingBoxFormat", "SanitizeBoundingBoxes"),
}
_TAKE_ARRAYS = {"ToImage", "ToPILImage", "ToTensor"}
_NEED_TENSORS = {"ConvertImageDtype", "Normalize", "ToDtype"}


class PlainStep:
    def __init__(self, step: Any) -> None:
        self.step = step
        inner = unwrapped(step)
        self._native = native_name(inner)
        self.name = self._native or (repr(inner) if isinstance(inner, ProcessorTransform) else type(inner).__name__)
        if isinstance(inner, ProcessorTransform):
            self.deterministic = bool(claim(inner.processor, "deterministic"))
            self.thread_safe = self.deterministic and bool(claim(inner.processor, "thread_safe"))
        elif isinstance(inner, OwnStep):
            self.deterministic = self.thread_safe = not inner.random
        else:
            self.deterministic = self.thread_safe = self._native in _DETERMINISTIC
        self.uses_globals = not self.deterministic

    def __str__(self) -> str:
        return f"as it is: {self.name}"

    def run(self, value: Any, dice: object) -> Any:
        value = resolved(value)
        if isinstance(value, np.ndarray) and self._native and self._native not in _TAKE_ARRAYS:
            value = array_to_image(value)
        if self._native in _NEED_TENSORS and isinstance(value, Image.Image):
            raise DataError(f"{self.name} needs a tensor but got a PIL image. Put ToTensor or ToImage before it.")
        return self.step(value)


def may_change_input(step: Any) -> bool:
    step = unwrapped(step)
    if isinstance(step, ProcessorTransform) and is_built_in(type(step.processor)):
        # Only the user's steps inside a built-in could, and it guards against those itself.
        return False
    if native_name(step) is None:
        return not isinstance(step, OwnStep)
    return bool(getattr(step, "inplace", False)) or any(map(may_change_input, getattr(step, "transforms", ())))
