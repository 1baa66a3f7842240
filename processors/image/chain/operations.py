"""The table of image operations: all that a chain knows about each kind of step."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from mmproc.processors.image.fused import augment, policies
from mmproc.processors.image.fused.functional import Library
from mmproc.processors.image.fused.geometry import (
    CenterCrop,
    Flip,
    FusedOp,
    RandomCrop,
    RandomResizedCrop,
    Resize,
    Unchanged,
)
from mmproc.processors.image.fused.kernels import BICUBIC, BILINEAR, LANCZOS, NEAREST
from mmproc.processors.image.fused.lazy_image import Resampling
from mmproc.processors.image.values import GrayScaleTo3Channels
from . import own_steps
from .adapters import ProcessorTransform


def transform_classes(module: Any) -> dict[str, type]:
    """Return the transform classes of `module` by name."""
    named = inspect.getmembers(module, inspect.isclass)
    return {name: cls for name, cls in named if not issubclass(cls, enum.Enum) and name != "Transform"}


V1, V2 = transform_classes(v1), transform_classes(v2)


def native_name(step: Any) -> str | None:
    """Return the class name of `step` if it is one of torchvision's transforms, and not a subclass. Otherwise None."""
    name = type(step).__name__
    return name if type(step) in (V1.get(name), V2.get(name)) else None


@dataclass(frozen=True)
class Operation:
    """What a chain knows about one kind of step. It is a row of `OPERATIONS`."""

    deterministic: bool = True
    """It uses no random numbers."""
    fuse: Callable[[Any, bool], FusedOp | None] | None = None
    """A function `(step, on_tensor)` that returns the step as a FusedOp, or None if its settings cannot be fused."""
    per_pixel: bool = False
    """On a tensor, each result depends on one input value alone, so it can go into a run's lookup table."""
    makes_tensor: bool = False
    """It turns an image into a tensor, and so is the first step of the lookup table."""
    values: Literal["kept", "0 to 255", "0 to 1", "converted", "normalized", "unknown"] = "kept"
    """What the range of the values is afterwards. A conversion depends on the step's `dtype` and `scale`."""
    only_copies: bool = False
    """It only crops, flips or copies, which Pillow does faster than a PIL image's pixels can be copied out."""
    takes_arrays: bool = False
    """It accepts a NumPy array, so an array is not converted to a PIL image first."""
    needs_tensor: bool = False
    """A PIL image as its input is an error."""
    v1_needs: Literal["tensor", "levels", None] = None
    """What the step fails without in v1, though perhaps only for some of its draws."""
    has_size: bool = False
    """Its `size` param is checked when the chain is built."""


def _resize(step: Any, on_tensor: bool) -> FusedOp | None:
    if (how := _resampling(step, on_tensor)) is None or step.size is None:
        return None
    return Resize((step.size,) if isinstance(step.size, int) else tuple(step.size), step.max_size, how)


def _random_resized_crop(step: Any, on_tensor: bool) -> FusedOp | None:
    log_ratio, how = tuple(torch.log(torch.tensor(step.ratio)).tolist()), _resampling(step, on_tensor)
    return how and RandomResizedCrop(tuple(step.size), tuple(step.scale), tuple(step.ratio), log_ratio, how)


def _random_crop(step: Any, on_tensor: bool) -> FusedOp | None:
    padding = _sides(step.padding, is_v2 := is_v2_step(step))
    is_plain = min(padding) >= 0 and step.fill == 0 and step.padding_mode == "constant"
    return RandomCrop(tuple(step.size), padding, step.pad_if_needed, is_v2) if is_plain else None


def _flip(horizontal: bool, step: Any, on_tensor: bool) -> FusedOp:
    return Flip(_chance(step), horizontal)


def _chance(step: Any) -> float:
    return torch.tensor(float(step.p)).item()  # torchvision compares in float32.


def _row(make: Callable[[Any, Library], FusedOp | None], deterministic: bool = False) -> Operation:
    """The row of a step that `make(step, library)` fuses. A step with a `p` does its work only sometimes."""

    def fuse(step: Any, on_tensor: bool) -> FusedOp | None:
        # v2 may have a fill for each type of input.
        op = None if isinstance(getattr(step, "fill", 0), dict) else make(step, Library(is_v2_step(step), on_tensor))
        return policies.Sometimes((op,), _chance(step)) if op and hasattr(step, "p") else op

    return Operation(deterministic, fuse)


def _call(name: str, *attributes: str, deterministic: bool = False) -> Operation:
    """The row of a step that calls torchvision's function `name` with these of its attributes."""
    return _row(lambda step, library: augment.Call(library, name, _values(step, *attributes)), deterministic)


def _on_levels(row: Operation) -> Operation:
    return replace(row, v1_needs="levels")


def _values(step: Any, *names: str) -> tuple[Any, ...]:
    return tuple(tuple(value) if isinstance(value := getattr(step, name), list) else value for name in names)


def _options(step: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(step, name) for name in ("interpolation", "fill", *names)}


def _pad(step: Any, library: Library) -> FusedOp | None:
    padding = [step.padding] if isinstance(step.padding, int) else list(step.padding)
    return augment.Call(library, "pad", (padding, step.fill, step.padding_mode)) if min(padding) >= 0 else None


def _photometric_distortion(step: Any, on_tensor: bool) -> FusedOp:
    ranges = _values(step, "brightness", "contrast", "saturation", "hue")
    return augment.PhotometricDistort(Library(True, on_tensor), ranges, _chance(step))


def _erasing(step: Any, on_tensor: bool) -> FusedOp | None:
    value = [step.value] if isinstance(step.value, int | float) else step.value
    values = None if value is None or isinstance(value, str) else tuple(map(float, value))
    low, high = torch.log(torch.tensor(step.ratio)).tolist()
    return augment.RandomErasing(_chance(step), tuple(step.scale), (low, high), values) if on_tensor else None


def _container(make: Callable[[Any, tuple[FusedOp, ...]], FusedOp]) -> Operation:
    """The row of a step that `make(step, ops)` fuses, if all its `transforms` can be."""

    def fuse(step: Any, on_tensor: bool) -> FusedOp | None:
        ops = [(row := operation_of(inner)).fuse and row.fuse(inner, on_tensor) for inner in step.transforms]
        fused = tuple(op for op in ops if op and not isinstance(op, own_steps.GreyOrRGB))
        return make(step, fused) if len(fused) == len(ops) else None

    return Operation(False, fuse)


def is_v2_step(step: Any) -> bool:
    """Whether `step` is one of torchvision's v2 transforms."""
    return isinstance(step, v2.Transform)


def _itself(step: Any, on_tensor: bool) -> FusedOp | None:
    return None if on_tensor else step


_PLAIN = Operation()
_TO_RGB = Operation(
    fuse=lambda step, on_tensor: augment.Rgb(Library(True, on_tensor)), per_pixel=True, only_copies=True
)
_CONVERSION = Operation(per_pixel=True, values="converted", needs_tensor=True)

OPERATIONS: dict[str | type, Operation] = {
    # torchvision's steps, by the name that they have in both v1 and v2
    "Resize": Operation(fuse=_resize, has_size=True),
    "CenterCrop": Operation(fuse=lambda step, _: CenterCrop(tuple(step.size)), only_copies=True, has_size=True),
    "RandomCrop": Operation(False, _random_crop, only_copies=True, has_size=True),
    "RandomResizedCrop": Operation(False, _random_resized_crop, has_size=True),
    "RandomHorizontalFlip": Operation(False, partial(_flip, True), only_copies=True),
    "RandomVerticalFlip": Operation(False, partial(_flip, False), only_copies=True),
    "Pad": _row(_pad, deterministic=True),
    "Grayscale": _call("rgb_to_grayscale", "num_output_channels", deterministic=True),
    "RandomGrayscale": _row(lambda step, library: augment.Greyed(library)),
    "ColorJitter": _row(
        lambda s, library: augment.ColorJitter(library, _values(s, "brightness", "contrast", "saturation", "hue"))
    ),
    "RandomPhotometricDistort": Operation(False, _photometric_distortion),
    "GaussianBlur": _row(lambda step, library: augment.GaussianBlur(library, *_values(step, "kernel_size", "sigma"))),
    "RandomSolarize": _call("solarize", "threshold"),
    "RandomPosterize": _on_levels(_call("posterize", "bits")),
    "RandomInvert": _call("invert"),
    "RandomEqualize": _on_levels(_call("equalize")),
    "RandomAutocontrast": _call("autocontrast"),
    "RandomAdjustSharpness": _call("adjust_sharpness", "sharpness_factor"),
    "RandomRotation": _row(
        lambda s, library: augment.RandomRotation(library, _options(s, "expand", "center"), tuple(s.degrees))
    ),
    "RandomAffine": _row(
        lambda s, library: augment.RandomAffine(
            library, _options(s, "center"), *_values(s, "degrees", "translate", "scale", "shear")
        )
    ),
    "RandomPerspective": _row(lambda s, library: augment.Perspective(library, _options(s), s.distortion_scale)),
    "RandomErasing": Operation(False, _erasing, v1_needs="tensor"),
    "RandAugment": _on_levels(_row(lambda step, library: policies.RandAugment(library, step))),
    "TrivialAugmentWide": _on_levels(_row(lambda step, library: policies.TrivialAugment(library, step))),
    "AutoAugment": _on_levels(_row(lambda step, library: policies.AutoAugment(library, step))),
    "Compose": _container(lambda step, ops: policies.InTurn(ops)),
    "RandomApply": _container(lambda step, ops: policies.Sometimes(ops, _chance(step))),
    "RandomChoice": _container(
        lambda step, ops: policies.RandomChoice(ops, step.p and tuple(step.p), is_v2_step(step))
    ),
    "RandomOrder": _container(lambda step, ops: policies.RandomOrder(ops, is_v2_step(step))),
    "Identity": Operation(fuse=lambda step, _: Unchanged(), only_copies=True),
    "FiveCrop": Operation(has_size=True),
    "TenCrop": Operation(has_size=True),
    "ToTensor": Operation(makes_tensor=True, values="0 to 1", takes_arrays=True),
    "PILToTensor": Operation(makes_tensor=True, values="0 to 255", only_copies=True),
    "ToImage": Operation(makes_tensor=True, only_copies=True, takes_arrays=True),
    "ToPILImage": Operation(values="0 to 255", takes_arrays=True),
    "ToDtype": _CONVERSION,
    "ConvertImageDtype": _CONVERSION,
    "Normalize": Operation(per_pixel=True, values="normalized", needs_tensor=True),
    "RGB": _TO_RGB,
    "ToPureTensor": Operation(per_pixel=True),
    "LinearTransformation": Operation(values="unknown"),
    "Lambda": Operation(False, values="unknown"),
    **dict.fromkeys(("ClampBoundingBoxes", "ConvertBoundingBoxFormat", "SanitizeBoundingBoxes"), _PLAIN),
    # our own steps and processors, by their class
    own_steps.ResizeShortest: Operation(fuse=_itself),
    own_steps.GreyOrRGB: Operation(fuse=_itself),
    own_steps.NormalizeBGR255: Operation(per_pixel=True, values="normalized"),
    own_steps.PadToSquare: _PLAIN,
    GrayScaleTo3Channels: _TO_RGB,
}


_COLOUR_STEPS = {
    *("ColorJitter", "RandomPhotometricDistort", "Grayscale", "RandomGrayscale", "GaussianBlur", "RandomSolarize"),
    *("RandomPosterize", "RandomInvert", "RandomEqualize", "RandomAutocontrast", "RandomAdjustSharpness"),
    *("ToTensor", "Normalize", "RandomApply", "RandomChoice", "RandomOrder"),
}


def changes_only_colours(step: Any) -> bool:
    """Whether `step` leaves boxes and masks alone, so that it can be fused beside them."""
    return native_name(step) in _COLOUR_STEPS and all(map(changes_only_colours, getattr(step, "transforms", ())))


def operation_of(step: Any) -> Operation:
    """Return the row for the exact class of `step`. A step without a row counts as random, and is not fused."""
    name = native_name(step)
    key = name or type(step.processor if isinstance(step, ProcessorTransform) else step)
    return OPERATIONS.get(key) or Operation(deterministic=False, values="kept" if name else "unknown")


_METHODS = {"nearest": NEAREST, "nearest-exact": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC, "lanczos": LANCZOS}


def _resampling(step: Any, on_tensor: bool) -> Resampling | None:
    is_v2 = is_v2_step(step)
    name = getattr(step.interpolation, "value", step.interpolation)
    method = _METHODS.get(name, name if name in _METHODS.values() else None)
    # Only here does torch resize uint8 tensors with Pillow's method.
    if method is None or (on_tensor and not (is_v2 and step.antialias and method in (BILINEAR, BICUBIC))):
        return None
    return Resampling(method, on_tensor, is_v2, step.interpolation, step.antialias)


def _sides(padding: Any, is_v2: bool) -> tuple[int, ...]:
    """Convert RandomCrop's `padding` to left, top, right, bottom."""
    if is_v2 and padding:
        left, right, top, bottom = padding
        return left, top, right, bottom
    given = [padding or 0] if padding is None or isinstance(padding, int) else list(padding)
    return tuple(given * 4)[:4]
