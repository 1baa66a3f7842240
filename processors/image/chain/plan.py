"""Planning a chain once: which steps fuse, and whether its value ranges make sense."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import get_size

from mmproc.core.chunk import Column
from mmproc.core.deferred import resolved
from mmproc.core.errors import ConfigError, DataError
from mmproc.core.images.decoding import ImageFile
from mmproc.core.images.masks import as_mask
from mmproc.core.processor import KEEP
from mmproc.core.rng import SampleRng, seed_rngs
from mmproc.processors.image.fused.augment import RandomErasing
from mmproc.processors.image.fused.geometry import FusedOp
from mmproc.processors.image.fused.output import ImageColumn, materialized
from mmproc.processors.image.values import array_to_image, checked_image
from .adapters import SampleDropped, unwrapped
from .operations import changes_only_colours, is_v2_step, native_name, operation_of
from .runs import FusedRun, FusedRunOnImage, PlainStep, may_change_input


@dataclass
class Targets:
    """Converts a sample's boxes, masks and labels to and from torchvision's `tv_tensors`."""

    keys: dict[str, str]
    """The sample's key for any of `boxes`, `masks` and `labels`."""
    box_format: str

    def wrap(self, image: Any, item: Mapping[str, Any]) -> dict[str, Any]:
        """Return the input for v2 steps: a dict of `image` and copies of the targets in `item`."""
        image = array_to_image(resolved(image))
        size = tuple(get_size(image))
        # The image goes first, because v2 treats only the first plain tensor as an image.
        sample = {"image": image} | {
            role: (_masks if role == "masks" else _copy)(item[key]) for role, key in self.keys.items()
        }
        if (boxes := sample.get("boxes")) is not None:
            if boxes.numel() and (boxes.ndim != 2 or boxes.shape[1] != 4):
                raise DataError(f"{self.keys['boxes']!r} must have shape [n, 4], not {list(boxes.shape)}")
            boxes = boxes.reshape(-1, 4).float()
            sample["boxes"] = tv_tensors.BoundingBoxes(boxes, format=self.box_format, canvas_size=size)
        if (masks := sample.get("masks")) is not None:
            if masks.shape[-2:] != size:
                raise DataError(f"{self.keys['masks']!r} has shape {list(masks.shape)}, but the image has {list(size)}")
            sample["masks"] = tv_tensors.Mask(masks)
        if "labels" in sample and not sample["labels"].numel():
            sample["labels"] = sample["labels"].long()
        return sample

    def unwrap(self, sample: dict[str, Any]) -> dict[str, Any]:
        """Return the v2 steps' result `sample` under the original keys, with the targets as plain tensors."""
        return {"image": sample["image"]} | {
            key: sample[role].as_subclass(torch.Tensor) for role, key in self.keys.items()
        }


def _copy(value: Any) -> torch.Tensor:
    value = resolved(value)
    return value.clone() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def _masks(value: Any) -> torch.Tensor:
    """Masks as a tensor of their own. A file or a PIL image gives its class numbers, and a list of those is stacked."""
    if isinstance(value, str | bytes | os.PathLike):
        value = ImageFile(os.fspath(value))
    if isinstance(value, ImageFile | Image.Image):
        return as_mask(value)
    if isinstance(value, list) and value and not isinstance(value[0], list | np.ndarray):
        return torch.stack(list(map(_masks, value)))
    return _copy(value)


class Plan:
    """The steps of a chain, grouped into fused runs and plain steps.

    Args:
        steps: The steps, in order.
        fuse: Whether steps are fused where they can be.
        reduced_decode: Whether a large JPEG may be decoded at a smaller scale.
        targets: The boxes, masks and labels that move along with the image.
        key: The key of the image.
        convert: Checks and converts the input, if that is not an image.
    """

    def __init__(
        self,
        steps: list[Any],
        fuse: bool,
        reduced_decode: bool = False,
        targets: Targets | None = None,
        key: str = "image",
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        self.key, self._convert = key, convert
        self.targets = targets
        self._fuse, self._reduced_decode = fuse, reduced_decode
        self._make(steps)

    def follow(self, steps: list[Any]) -> None:
        """Plan again if a user has edited `steps`, since fused runs copy their settings."""
        try:
            is_same = self._steps == steps and self._settings == list(map(vars, self._fused_steps))
        except (RuntimeError, ValueError):  # A tensor or an array was replaced by another.
            is_same = False
        if not is_same:
            self._make(steps)

    def _make(self, steps: list[Any]) -> None:
        _check_value_range(steps)
        self.parts = (
            _fused_parts(steps, self._reduced_decode, bool(self.targets))
            if self._fuse
            else [PlainStep(step) for step in steps]
        )
        self.deterministic = all(part.deterministic for part in self.parts)
        self.thread_safe = all(part.thread_safe for part in self.parts)
        self.uses_global_rngs = any(part.uses_global_rngs for part in self.parts)
        self.may_change_input = any(map(may_change_input, steps))
        self._fused_steps = list(_with_nested(map(unwrapped, steps))) if self._fuse else []
        self._settings = [{k: list(v) if type(v) is list else v for k, v in vars(s).items()} for s in self._fused_steps]
        self._steps = list(steps)

    def __str__(self) -> str:
        return "\n".join(map(str, self.parts))

    def run_one(self, item: dict[str, Any]) -> dict[str, Any] | None:
        """Run the steps on `item`, using the global generators. Return None if a step drops the sample."""
        result = self._run(item, None if self.deterministic else SampleRng())
        return None if result is None else result | {self.key: materialized(result[self.key])}

    def run_batch(self, columns: dict[str, Column], seeds: list[int] | None) -> dict[str, Any]:
        """Run the steps on each sample of `columns`, seeded by its entry in `seeds`, and return the new columns."""
        size, rng, keep = len(columns[self.key]), SampleRng(), []
        images = ImageColumn(size)
        results: dict[str, Any] = {key: [] for key in columns} | {self.key: images}
        for position in range(size):
            item = {key: column[position] for key, column in columns.items()}
            result = self.run_seeded(item, rng, seeds[position] if seeds else None)
            keep.append(result is not None)
            for key, column in results.items():
                column.append(result and result[key])
        return results | {self.key: images.column(), KEEP: keep}

    def run_seeded(self, item: dict[str, Any], rng: SampleRng, seed: int | None) -> dict[str, Any] | None:
        """Run the steps on one sample, with the numbers of `seed`. `rng` must not be used with another plan."""
        if seed is not None and self.uses_global_rngs:
            seed_rngs(seed)
        elif seed is not None and not self.deterministic:
            rng.reseed(seed)
        return self._run(item, rng)

    def _run(self, item: dict[str, Any], rng: SampleRng | None) -> dict[str, Any] | None:
        """Run the steps on one sample. The image in the result may still be a PendingTensor."""
        value = self._convert(item[self.key]) if self._convert else item[self.key]
        value = checked_image(value, self.may_change_input)
        if self.targets:
            value = self.targets.wrap(value, item)
        try:
            for position, part in enumerate(self.parts):
                value = part.run(materialized(value) if position else value, rng)
        except SampleDropped:
            return None
        return self.targets.unwrap(value) if self.targets else {self.key: value}


def _with_nested(steps: Iterable[Any]) -> Iterator[Any]:
    """torchvision's steps among `steps`, and those inside its containers."""
    for step in filter(native_name, steps):
        yield step
        yield from _with_nested(getattr(step, "transforms", ()))


class _RunBuilder:
    """Collects the steps of one fused run, and tracks which of `FusedOp.needs` they still satisfy."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, FusedOp | None]] = []
        self._is_tensor = self._has_erased = False
        self._unchanged = {"levels", "zero", "nothing"}

    def try_add(self, step: Any) -> bool:
        """Add `step` if it can be part of this run, and return whether it was added."""
        operation = operation_of(step)
        op = operation.fuse and operation.fuse(step, self._is_tensor)
        joins_table = operation.per_pixel if self._is_tensor else operation.makes_tensor
        if op and (op.needs not in self._unchanged or (self._has_erased and not isinstance(op, RandomErasing))):
            op = None
        if not (op or joins_table):
            return False
        self._has_erased |= isinstance(op, RandomErasing)
        self.steps.append((step, op))
        self._is_tensor |= operation.makes_tensor
        if operation.values == "normalized":
            self._unchanged -= {"levels", "zero"}
        elif operation.values == "0 to 1" or (operation.values == "converted" and step.dtype != torch.uint8):
            self._unchanged -= {"levels"}
        return True


def _fused_parts(steps: list[Any], reduced_decode: bool, with_targets: bool) -> list[FusedRun | PlainStep]:
    groups: list[_RunBuilder | PlainStep] = []
    for step in steps:
        inner = unwrapped(step) if with_targets else step
        if with_targets and not changes_only_colours(inner):
            groups.append(PlainStep(step))
        elif not (groups and isinstance(groups[-1], _RunBuilder) and groups[-1].try_add(inner)):
            run = _RunBuilder()
            groups.append(run if run.try_add(inner) else PlainStep(step))
    kind = FusedRunOnImage if with_targets else FusedRun
    return [kind(group.steps, reduced_decode) if isinstance(group, _RunBuilder) else group for group in groups]


def _check_value_range(steps: list[Any]) -> None:
    """Refuse a Normalize meant for 0 to 1 on values that still run to 255, and 8-bit steps on floats."""
    is_float, unscaled_at, is_fraction = False, None, False
    for position, step in enumerate(map(unwrapped, steps)):
        values = operation_of(step).values
        if is_fraction and operation_of(step).v1_needs == "levels" and not is_v2_step(step):
            raise ConfigError(f"{native_name(step)} works on 8-bit pictures. Put it before ToTensor.", position)
        is_fraction = values == "0 to 1" or (is_fraction and values in ("kept", "normalized"))
        if values in ("0 to 1", "unknown") or (values == "normalized" and not native_name(step)):
            is_float, unscaled_at = True, None
        elif values == "converted" and isinstance(step.dtype, torch.dtype):
            if not is_float and not getattr(step, "scale", True):
                unscaled_at = position
            is_float = step.dtype.is_floating_point
        elif values == "normalized":
            mean, std = (torch.as_tensor(each, dtype=torch.float64) for each in (step.mean, step.std))
            if len({mean.numel(), std.numel()} - {1}) > 1:
                raise ConfigError(f"needs as many values as the std has, {std.numel()}", position, "params", "mean")
            later = [native_name(unwrapped(each)) for each in steps[position + 1 : position + 2]]
            if native_name(step) and not is_v2_step(step) and later in (["ToTensor"], ["PILToTensor"]):
                raise ConfigError(f"Normalize works on a tensor. Put it after {later[0]}.", position)
            if not std.all():
                raise ConfigError(f"Normalize would divide by zero: {step.std}", position, "params", "std")
            if unscaled_at is not None and 0 < mean.max() <= 1 and std.max() <= 1:
                raise ConfigError(
                    f"ToDtype leaves the values at 0 to 255, but the mean and std of Normalize (step {position}) are "
                    "meant for 0 to 1. Add `scale: true`.",
                    unscaled_at,
                )
            unscaled_at = None
