"""A run of known steps as one pass: decode, resize only what survives the crop, and write into the batch."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from ...core import buffers
from ...core.chunk import Column, resolved
from .canvas import Canvas, JpegCanvas, PillowCanvas, PlainCanvas
from .decoding import ImageFile
from .dice import Dice
from .geometry import Geometry, Resize
from .own_steps import NormalizeBGR255
from .plain import PlainStep
from .values import array_to_image, suits_kernels

_ONLY_MOVE_PIXELS = {"CenterCrop", "RandomCrop", "RandomHorizontalFlip", "RandomVerticalFlip", "PILToTensor", "ToImage"}
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


class Table(NamedTuple):
    """What the steps after the geometry make of each of the 256 levels, by channel."""

    bits: np.ndarray
    dtype: torch.dtype
    is_tv_image: bool
    reverses_channels: bool

    @classmethod
    def of(cls, steps: list[Callable[[Any], Any]], channels: int) -> "Table":
        """The real steps, run on a picture of all 256 levels. So the values are torchvision's to the bit."""
        ramp: Any = Image.fromarray(np.arange(256, dtype=np.uint8)[None]).convert("RGB" if channels == 3 else "L")
        for step in steps:
            ramp = step(ramp)
        values = ramp.as_subclass(torch.Tensor)[:, 0].contiguous()
        bits = values.view(_BITS[values.dtype.itemsize]).numpy()
        reversals = sum(isinstance(step, NormalizeBGR255) and step.to_bgr255 for step in steps)
        return cls(bits, values.dtype, isinstance(ramp, tv_tensors.Image), channels == 3 and reversals % 2 == 1)


class Unwritten(NamedTuple):
    """The result of a run, ready to be written wherever it is wanted."""

    canvas: Canvas
    table: Table

    @property
    def layout(self) -> tuple[tuple[int, int, int], torch.dtype]:
        return (len(self.table.bits), self.canvas.height, self.canvas.width), self.table.dtype

    def write(self, target: np.ndarray) -> None:
        if not self.table.reverses_channels:
            self.canvas.write(self.table.bits, target)
            return
        for plane in range(3):
            channel = Canvas(self.canvas.settle()[..., 2 - plane, None])
            channel.mirrored = self.canvas.mirrored
            channel.write(self.table.bits[plane : plane + 1], target[plane : plane + 1])

    def tensor(self) -> torch.Tensor:
        shape, dtype = self.layout
        bits = np.empty(shape, self.table.bits.dtype)
        self.write(bits)
        tensor = torch.from_numpy(bits).view(dtype)
        return tv_tensors.Image(tensor) if self.table.is_tv_image else tensor


def open_file(file: ImageFile, reduced_decode: bool = False) -> Canvas:
    if file.is_at_hand and not reduced_decode:
        return Canvas(file.pixels())
    data = file.read()
    if jpeg := file.as_jpeg(data):
        return JpegCanvas(file, jpeg, reduced_decode)
    return Canvas(file.pixels() if file.is_at_hand else file.decode_any(data, file.params))


def finished(value: Any) -> Any:
    return value.tensor() if isinstance(value, Unwritten) else resolved(value)


class ImageColumn:
    """Collects a batch's images, straight into one tensor for as long as they are alike."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._written = 0
        self._layout: Any = None
        self._others: list[Any] = []

    def append(self, value: Any) -> None:
        if isinstance(value, Unwritten) and not self._others:
            if self._layout is None:
                self._layout = shape, dtype = value.layout
                self._batch = buffers.empty((self._size, *shape), dtype)
                self._bits = self._batch.view(_BITS[dtype.itemsize]).numpy()
            if value.layout == self._layout:
                value.write(self._bits[self._written])
                self._written += 1
                return
        self._others.append(finished(value))

    def column(self) -> Column:
        if self._written == self._size:
            return self._batch
        return [*(self._batch[: self._written].clone() if self._written else ()), *self._others]


class FusedRun:
    thread_safe = True
    uses_globals = False

    def __init__(self, steps: list[tuple[Any, Geometry | None]], reduced_decode: bool) -> None:
        """`steps` pairs each step with its geometry, or with None if it maps each pixel on its own."""
        self._steps = [(PlainStep(step), geometry) for step, geometry in steps]
        self._geometry = [geometry for _, geometry in steps if geometry]
        self._pointwise: list[Callable[[Any], Any]] = [step for step, geometry in steps if geometry is None]
        self._reduced_decode = reduced_decode
        self._tables: dict[int, Table] = {}
        self.deterministic = not any(geometry.random for geometry in self._geometry)
        # Pillow crops, flips and copies in less time than it takes to get at its pixels.
        self._beats_pillow = any(step.name not in _ONLY_MOVE_PIXELS for step, _ in self._steps)

        # What a cache can store. A reduced decode picks its scale at the first resize, so that must be included.
        fixed = list(takewhile(lambda geometry: not geometry.random, self._geometry))
        storable = not reduced_decode or any(isinstance(geometry, Resize) for geometry in fixed)
        self._fixed = fixed if storable else []
        self._recipe = repr((self._fixed, reduced_decode))

    def __str__(self) -> str:
        return f"fused: {', '.join(step.name for step, _ in self._steps)}"

    def run(self, value: Any, dice: Dice | None) -> Any:
        geometry = self._geometry
        if isinstance(value, ImageFile) and value.cache and self._fixed:
            canvas = Canvas(value.cached(self._recipe, lambda: self._fixed_part(value.uncached())))
            geometry = geometry[len(self._fixed) :]
        elif isinstance(value, ImageFile):
            canvas = open_file(value, self._reduced_decode)
        elif isinstance(value, Image.Image) and suits_kernels(value) and self._beats_pillow:
            canvas = PillowCanvas(value)
        elif isinstance(value, np.ndarray) and suits_kernels(value):
            canvas = Canvas(np.atleast_3d(value))
        else:
            return self._run_plainly(value, dice)
        for step in geometry:
            step.apply(canvas, dice)
        if not self._pointwise:
            return canvas.to_image()
        return Unwritten(canvas, self._table(canvas.settle().shape[2]))

    def _fixed_part(self, file: ImageFile) -> np.ndarray:
        canvas = open_file(file, self._reduced_decode)
        for step in self._fixed:
            step.apply(canvas, None)
        return canvas.settle()

    def _run_plainly(self, value: Any, dice: Dice | None) -> Any:
        for step, geometry in self._steps:
            if geometry is None or not geometry.random:
                value = step.run(value, dice)
            else:
                canvas = PlainCanvas(array_to_image(value))
                geometry.apply(canvas, dice)
                value = canvas.value
        return value

    def _table(self, channels: int) -> Table:
        if channels not in self._tables:
            self._tables[channels] = Table.of(self._pointwise, channels)
        return self._tables[channels]
