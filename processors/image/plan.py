"""Planning a chain once: which steps fuse, and whether its value ranges make sense."""

from collections.abc import Callable
from typing import Any

import torch

from ...core.chunk import Column
from ...core.errors import ConfigError
from ...core.processor import KEEP
from ...core.randomness import seed_globals
from .adapters import ProcessorTransform, SampleDropped, unwrapped
from .channels import GrayScaleTo3Channels
from .dice import Dice
from .fused import FusedRun, ImageColumn, finished
from .geometry import Flip, Geometry, restate
from .own_steps import NormalizeBGR255, OwnStep
from .plain import PlainStep, may_change_input
from .steps import native_name
from .targets import Targets
from .values import accepted

_TO_TENSOR = {"PILToTensor", "ToImage", "ToTensor"}
_CONVERSIONS = {"ConvertImageDtype", "ToDtype"}
_POINTWISE = {"Normalize", "RGB", "ToPureTensor", *_CONVERSIONS}


class Plan:
    def __init__(
        self,
        steps: list[Any],
        fuse: bool,
        reduced_decode: bool = False,
        targets: Targets | None = None,
        key: str = "image",
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        """`convert` checks and converts an input that is not an image."""
        _check_value_range(steps)
        self.key, self._convert = key, convert
        self.targets = targets
        self.parts = _fused_parts(steps, reduced_decode) if fuse else [PlainStep(step) for step in steps]
        self.deterministic = all(part.deterministic for part in self.parts)
        self.thread_safe = all(part.thread_safe for part in self.parts)
        self.uses_globals = any(part.uses_globals for part in self.parts)
        self.may_change_input = any(map(may_change_input, steps))

    def __str__(self) -> str:
        return "\n".join(map(str, self.parts))

    def run_one(self, item: dict[str, Any]) -> dict[str, Any] | None:
        """Draws from the caller's generators."""
        result = self._run(item, None if self.deterministic else Dice())
        return None if result is None else result | {self.key: finished(result[self.key])}

    def run_batch(self, columns: dict[str, Column], seeds: list[int] | None) -> dict[str, Any]:
        size = len(columns[self.key])
        dice = None if self.deterministic else Dice()
        images = ImageColumn(size)
        results: dict[str, Any] = {key: [] for key in columns} | {self.key: images}
        keep = []
        for position in range(size):
            if seeds and self.uses_globals:
                seed_globals(seeds[position])
            elif seeds and dice:
                dice.seed(seeds[position])
            result = self._run({key: column[position] for key, column in columns.items()}, dice)
            keep.append(result is not None)
            for key, column in results.items():
                column.append(result and result[key])
        return results | {self.key: images.column(), KEEP: keep}

    def _run(self, item: dict[str, Any], dice: Dice | None) -> dict[str, Any] | None:
        """The image in the result may still be unwritten."""
        value = self._convert(item[self.key]) if self._convert else item[self.key]
        value = accepted(value, self.may_change_input)
        if self.targets:
            value = self.targets.wrap(value, item)
        try:
            for position, part in enumerate(self.parts):
                value = part.run(finished(value) if position else value, dice)
        except SampleDropped:
            return None
        return self.targets.unwrap(value) if self.targets else {self.key: value}


class _OpenRun:
    """The steps gathered for one fused run, and what they have made of the pixels so far."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, Geometry | None]] = []
        self.is_tensor = False
        self.levels_kept = True
        self.zero_kept = True

    def take(self, step: Any) -> bool:
        is_own_geometry = isinstance(step, OwnStep) and isinstance(step, Geometry) and not self.is_tensor
        geometry = step if is_own_geometry else restate(step, self.is_tensor)
        if not (self._commutes(geometry) if geometry else self._is_pointwise(step)):
            return False
        self.steps.append((step, geometry))
        name = native_name(step)
        self.is_tensor |= name in _TO_TENSOR
        normalizes = name == "Normalize" or isinstance(step, NormalizeBGR255)
        self.zero_kept &= not normalizes
        self.levels_kept &= not normalizes and name != "ToTensor" and getattr(step, "dtype", torch.uint8) == torch.uint8
        return True

    def _commutes(self, geometry: Geometry) -> bool:
        """The pass does all geometry first, which must not change the result."""
        return isinstance(geometry, Flip) or (self.zero_kept if geometry.may_pad else self.levels_kept)

    def _is_pointwise(self, step: Any) -> bool:
        if not self.is_tensor:
            return native_name(step) in _TO_TENSOR
        if isinstance(step, ProcessorTransform):
            return type(step.processor) is GrayScaleTo3Channels
        return isinstance(step, NormalizeBGR255) or native_name(step) in _POINTWISE


def _fused_parts(steps: list[Any], reduced_decode: bool) -> list[FusedRun | PlainStep]:
    groups: list[_OpenRun | PlainStep] = []
    for step in steps:
        if groups and isinstance(groups[-1], _OpenRun) and groups[-1].take(step):
            continue
        run = _OpenRun()
        groups.append(run if run.take(step) else PlainStep(step))
    return [FusedRun(group.steps, reduced_decode) if isinstance(group, _OpenRun) else group for group in groups]


def _check_value_range(steps: list[Any]) -> None:
    """Refuse a Normalize meant for 0 to 1 on values that still run to 255."""
    is_float, unscaled_at = False, None
    for position, step in enumerate(map(unwrapped, steps)):
        name = native_name(step)
        if name == "ToTensor":
            is_float, unscaled_at = True, None
        elif name in _CONVERSIONS and isinstance(step.dtype, torch.dtype):
            if not is_float and not getattr(step, "scale", True):
                unscaled_at = position
            is_float = step.dtype.is_floating_point
        elif name == "Normalize":
            mean, std = (torch.as_tensor(values, dtype=torch.float64) for values in (step.mean, step.std))
            if not std.all():
                raise ConfigError(f"Normalize would divide by zero: {step.std}", position, "params", "std")
            if unscaled_at is not None and 0 < mean.max() <= 1 and std.max() <= 1:
                raise ConfigError(
                    f"ToDtype leaves the values at 0 to 255, but the mean and std of Normalize (step {position}) are "
                    "meant for 0 to 1. Add `scale: true`.",
                    unscaled_at,
                )
            unscaled_at = None
        elif name is None and type(getattr(step, "processor", None)) is not GrayScaleTo3Channels:
            is_float, unscaled_at = True, None  # It may have rescaled.
