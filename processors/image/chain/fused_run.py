"""A run of known steps as one pass: decode, resize only what survives the crop, and write into the batch."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np
from PIL import Image

from mmproc.core.images.decoding import ImageFile
from mmproc.core.rng import SampleRng
from mmproc.processors.image.fused.geometry import FusedOp, Resize
from mmproc.processors.image.fused.lazy_image import EagerImage, LazyImage, LazyPillowImage, open_file
from mmproc.processors.image.fused.output import LookupTable, PendingTensor
from mmproc.processors.image.values import array_to_image, suits_kernels
from .operations import operation_of
from .own_steps import NormalizeBGR255
from .plain import PlainStep


class FusedRun:
    thread_safe = True
    uses_global_rngs = False

    def __init__(self, steps: list[tuple[Any, FusedOp | None]], reduced_decode: bool) -> None:
        """`steps` pairs each step with its operation, or with None if it goes into the lookup table."""
        self._steps = [(PlainStep(step), op) for step, op in steps]
        self._ops = [op for _, op in steps if op]
        self._per_pixel: list[Callable[[Any], Any]] = [step for step, op in steps if op is None]
        self._reduced_decode = reduced_decode
        self._tables: dict[int, LookupTable] = {}
        self.deterministic = not any(op.random for op in self._ops)
        # Pillow crops, flips and copies in less time than it takes to get at its pixels.
        self._beats_pillow = any(not operation_of(step).only_copies for step, _ in steps)

        # A cache can store the result of these. A reduced decode picks its scale at a resize, so it needs one.
        fixed = list(takewhile(lambda op: not op.random, self._ops))
        storable = not reduced_decode or any(isinstance(op, Resize) for op in fixed)
        self._fixed = fixed if storable else []
        self._recipe = repr((self._fixed, reduced_decode))

    def __str__(self) -> str:
        return f"fused: {', '.join(step.name for step, _ in self._steps)}"

    def run(self, value: Any, rng: SampleRng | None) -> Any:
        ops = self._ops
        if isinstance(value, ImageFile) and value.cache and self._fixed:
            image = LazyImage(value.cached(self._recipe, lambda: self._fixed_part(value.uncached())))
            ops = ops[len(self._fixed) :]
        elif isinstance(value, ImageFile):
            image = open_file(value, self._reduced_decode)
        elif isinstance(value, Image.Image) and suits_kernels(value) and self._beats_pillow:
            image = LazyPillowImage(value)
        elif isinstance(value, np.ndarray) and suits_kernels(value):
            image = LazyImage(np.atleast_3d(value))
        else:
            return self._run_plainly(value, rng)
        for op in ops:
            op.apply(image, rng)
        if not self._per_pixel:
            return image.to_image()
        return PendingTensor(image, self._table(image.materialize().shape[2]))

    def _fixed_part(self, file: ImageFile) -> np.ndarray:
        image = open_file(file, self._reduced_decode)
        for step in self._fixed:
            step.apply(image, None)
        return image.materialize()

    def _run_plainly(self, value: Any, rng: SampleRng | None) -> Any:
        for step, op in self._steps:
            if op is None or not op.random:
                value = step.run(value, rng)
            else:
                image = EagerImage(array_to_image(value))
                op.apply(image, rng)
                value = image.value
        return value

    def _table(self, channels: int) -> LookupTable:
        if channels not in self._tables:
            reversals = sum(isinstance(step, NormalizeBGR255) and step.to_bgr255 for step in self._per_pixel)
            self._tables[channels] = LookupTable.of(self._per_pixel, channels, reversals % 2 == 1)
        return self._tables[channels]
