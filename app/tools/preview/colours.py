"""What a processor does to the values of a picture, so that it can be undone."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from mmproc.core.registry import is_built_in
from mmproc.processors.detection.steps import DetectionNormalize, DetectionStep, DetectionToTensor
from mmproc.processors.image.chain import own_steps
from mmproc.processors.image.chain.adapters import ProcessorTransform, unwrapped
from mmproc.processors.image.chain.base import Chain
from mmproc.processors.image.chain.libraries import LibraryStep
from mmproc.processors.image.chain.operations import native_name, operation_of
from mmproc.processors.image.frcnn import FRCNNPreprocess
from mmproc.processors.image.views import MultiView
from mmproc.processors.pretrained.base import Pretrained
from mmproc.processors.video.clips import VideoNormalize, VideoToTensor


@dataclass(frozen=True)
class Colours:
    """How a picture's values are scaled: `values * scale + shift`, by channel, runs from 0 to 1."""

    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)
    bgr: bool = False
    is_float: bool = True
    is_normalised: bool = False
    are_views: bool = False
    """Its first axis counts the views of one picture."""
    doubt: str = ""
    """The reason why the scaling is uncertain. Empty if it is known."""

    def normalised(self, mean: Any, std: Any) -> "Colours":
        """The scaling after `(values - mean) / std`."""
        if len({np.size(part) for part in (mean, std, self.scale, self.shift)} - {1}) > 1:
            return Colours(doubt="it was normalised for different numbers of channels")
        scale, shift = np.multiply(self.scale, std), np.multiply(self.scale, mean) + self.shift
        return replace(self, scale=tuple(scale.flat), shift=tuple(shift.flat), is_float=True, is_normalised=True)

    def reversed(self) -> "Colours":
        """The scaling after the order of the channels is reversed."""
        return replace(self, scale=self.scale[::-1], shift=self.shift[::-1], bgr=not self.bgr)


UINT8_RANGE = Colours(scale=(1 / 255,), is_float=False)
"""Values from 0 to 255, as in a decoded file."""
UNKNOWN_SCALING = Colours(doubt="it is not known how the values were scaled")


def changed_by(name: str) -> Colours:
    """The unknown scaling after the step `name` has changed the values."""
    return Colours(doubt=f"it is not known what {name} does to the values")


def colours_of(value: Any) -> Colours:
    """The scaling of a picture that no stage has worked on."""
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    if is_float or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        return UNKNOWN_SCALING
    return UINT8_RANGE


def runs_built_in_code(processor: Any) -> bool:
    """Whether `processor` is a built-in, or a subclass that only configures one."""
    lineage = type(processor).__mro__
    own = list(takewhile(lambda cls: not is_built_in(cls), lineage))
    methods = {name for cls in own for name, member in vars(cls).items() if inspect.isfunction(member)}
    parent = lineage[len(own)] if len(own) < len(lineage) else None
    return parent is not None and not any(hasattr(parent, name) for name in methods - {"__init__", "_steps"})


def after(colours: Colours, step: Any) -> Colours:
    """The scaling after `step`, which is a processor or a step of a chain."""
    step = unwrapped(step)
    if name := native_name(step):
        return _after_native(colours, step, name)
    if isinstance(step, own_steps.NormalizeBGR255):
        colours = colours.reversed().normalised(0, 1 / 255) if step.to_bgr255 else colours
        return colours.normalised(step.mean, step.std)
    if isinstance(step, LibraryStep):
        return (
            changed_by(step.name) if colours.is_float or "Normalize" in step.name or "create" in step.name else colours
        )
    if isinstance(step, own_steps.OwnStep):
        return colours
    return _after_processor(colours, step.processor if isinstance(step, ProcessorTransform) else step)


def of_views(processor: MultiView) -> dict[str, Colours]:
    """The scaling of each group of views."""
    groups = processor.transforms.items()
    return {name: replace(_after_one_of(UINT8_RANGE, [steps]), are_views=True) for name, steps in groups}


def of_pixel_values(processor: Pretrained) -> Colours:
    """The scaling of the `pixel_values` that a model's own processor gives."""
    settings = vars(processor.plan.encoder.library.parts.get("images", processor))
    if not (settings.get("do_rescale") and settings.get("image_mean")):
        return UNKNOWN_SCALING
    colours = Colours(scale=(1 / 255 / settings["rescale_factor"],), are_views=True)
    return (
        colours.normalised(settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else colours
    )


def _after_processor(colours: Colours, processor: Any) -> Colours:
    if not runs_built_in_code(processor):
        return changed_by(type(processor).__name__)
    if isinstance(processor, Chain):
        return _after_one_of(colours, [processor.transforms])
    if isinstance(processor, DetectionStep) and processor.branches:
        return _after_one_of(colours, processor.branches)
    if isinstance(processor, DetectionNormalize | VideoNormalize):
        return colours.normalised(processor.params.mean, processor.params.std)
    if isinstance(processor, DetectionToTensor | VideoToTensor):
        return Colours()
    if isinstance(processor, FRCNNPreprocess):
        model = processor.params.model
        return replace(UINT8_RANGE, bgr=processor.params.input.format == "BGR").normalised(
            model.pixel_mean, model.pixel_std
        )
    return colours


def _after_native(colours: Colours, step: Any, name: str) -> Colours:
    if hasattr(step, "transforms"):
        return _after_one_of(colours, _branches(step, name))
    values = operation_of(step).values
    if values == "normalized":
        return colours.normalised(step.mean, step.std)
    if values == "0 to 1":
        return colours if colours.is_float and not colours.doubt else Colours()
    if values == "0 to 255":
        return UINT8_RANGE
    if values == "converted" and isinstance(step.dtype, torch.dtype):
        if not step.dtype.is_floating_point:
            return UINT8_RANGE
        rescales = not colours.is_float and getattr(step, "scale", True)
        return Colours() if rescales else replace(colours, is_float=True)
    return changed_by(name) if values in ("unknown", "converted") else colours


def _branches(step: Any, name: str) -> list[list[Any]]:
    steps = list(step.transforms)
    if name == "RandomChoice":
        return [[each] for each in steps]
    if name == "RandomApply":
        return [branch for branch, chance in ((steps, step.p), ([], 1 - step.p)) if chance > 0]
    return [steps, steps[::-1]] if name == "RandomOrder" else [steps]


def _after_one_of(colours: Colours, branches: Iterable[Sequence[Any]]) -> Colours:
    """The scaling after a random choice among `branches`. It is known only if they all agree."""
    first, *others = (reduce(after, branch, colours) for branch in branches)
    return first if all(other == first for other in others) else Colours(doubt="the scaling depends on a random choice")
