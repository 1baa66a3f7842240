"""Steps that are not fused."""

from typing import Any

import numpy as np
from PIL import Image

from mmproc.core.deferred import resolved
from mmproc.core.errors import DataError
from mmproc.core.processor import is_built_in, trait
from mmproc.processors.image.values import array_to_image
from .adapters import ProcessorTransform, unwrapped
from .native import native_name
from .operations import operation_of
from .own_steps import OwnStep


class PlainStep:
    """Runs the code of `step` itself, after converting the input to a type that it takes."""

    def __init__(self, step: Any) -> None:
        self.step = step
        inner = unwrapped(step)
        self._native, operation = native_name(inner), operation_of(inner)
        self._takes_arrays, self._needs_tensor = operation.takes_arrays or not self._native, operation.needs_tensor
        self.name = self._native or (repr(inner) if isinstance(inner, ProcessorTransform) else type(inner).__name__)
        if isinstance(inner, ProcessorTransform):
            self.deterministic = bool(trait(inner.processor, "deterministic"))
            self.thread_safe = self.deterministic and bool(trait(inner.processor, "thread_safe"))
        elif isinstance(inner, OwnStep):
            self.deterministic = self.thread_safe = not inner.random
        else:
            self.deterministic = self.thread_safe = operation.deterministic
        self.uses_global_rngs = not self.deterministic

    def __str__(self) -> str:
        return f"as it is: {self.name}"

    def run(self, value: Any, rng: object) -> Any:
        """Run the step on `value`. `rng` is ignored, since the step uses the global generators."""
        value = resolved(value)
        if isinstance(value, np.ndarray) and not self._takes_arrays:
            value = array_to_image(value)
        if self._needs_tensor and isinstance(value, Image.Image):
            raise DataError(f"{self.name} needs a tensor but got a PIL image. Put ToTensor or ToImage before it.")
        return self.step(value)


def may_change_input(step: Any) -> bool:
    """Whether `step` might work in place, so that it must get a copy of the caller's image."""
    step = unwrapped(step)
    if isinstance(step, ProcessorTransform) and is_built_in(type(step.processor)):
        # A built-in never changes its input. If it contains a user's steps, it makes the copy for them itself.
        return False
    if native_name(step) is None:
        return not isinstance(step, OwnStep)
    return bool(getattr(step, "inplace", False)) or any(map(may_change_input, getattr(step, "transforms", ())))
