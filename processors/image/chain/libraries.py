"""Steps from albumentations, Kornia and timm. A config can name their transforms, and nothing else in any module."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from mmproc.core.errors import DataError
from mmproc.core.plugins import import_extra
from mmproc.processors.image.values import array_to_image

_TIMM_TRANSFORMS = {
    "auto_augment": ("rand_augment_transform", "auto_augment_transform", "augment_and_mix_transform"),
    "random_erasing": ("RandomErasing",),
    "transforms": ("RandomResizedCropAndInterpolation", "ResizeKeepRatio", "CenterCropOrPad", "RandomCropOrPad"),
    "transforms_factory": ("create_transform",),
}


class LibraryStep:
    """Runs the transform `step`, which a config calls `name`, on a picture in the form that its library takes."""

    defaults: ClassVar[dict[str, dict[str, Any]]] = {}
    """By transform: arguments to use in place of the library's defaults."""

    def __init__(self, name: str, step: Any) -> None:
        self.name, self.step = name, step

    @staticmethod
    def makers() -> dict[str, Callable[..., Any]]:
        """The library's transforms, by name."""
        raise NotImplementedError

    @property
    def moves_pixels(self) -> bool:
        """Whether it may leave boxes and masks behind."""
        return True

    def __call__(self, image: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


def _subclasses(module: Any, *bases: type) -> dict[str, Callable[..., Any]]:
    return {name: cls for name, cls in inspect.getmembers(module, inspect.isclass) if issubclass(cls, bases)}


def _albumentations() -> Any:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Its import would ask the network for a newer version.
    return import_extra("albumentations", "albumentations", "A step of albumentations")


class AlbumentationsStep(LibraryStep):
    """It gives back the type that it was given, except that a picture which has become floats is a tensor."""

    @staticmethod
    def makers() -> dict[str, Callable[..., Any]]:
        library = _albumentations()
        import_extra("cv2", "albumentations", "A step of albumentations").setNumThreads(0)  # Its pool breaks in a fork.
        return _subclasses(library, library.BasicTransform, library.BaseCompose)

    @property
    def moves_pixels(self) -> bool:
        def moves(step: Any) -> bool:
            inner = getattr(step, "transforms", None)
            return any(map(moves, inner)) if inner else not isinstance(step, _albumentations().ImageOnlyTransform)

        return moves(self.step)

    def __call__(self, image: Any) -> Any:
        is_tensor = isinstance(image, torch.Tensor)
        if is_tensor and image.dtype in (torch.bfloat16, torch.float16):  # OpenCV has neither.
            return self(image.float()).to(image.dtype)
        pixels = np.ascontiguousarray(_one_picture(image).permute(1, 2, 0).numpy()) if is_tensor else np.array(image)
        # Its transforms hold generators of their own. They follow torch's, which is seeded for each sample.
        self.step.set_random_seed(int(torch.randint(1 << 31, (), device="cpu")))
        result = self.step(image=pixels)["image"]
        if isinstance(result, torch.Tensor):
            return result
        if is_tensor or result.dtype != np.uint8:
            return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))
        return array_to_image(result)


class KorniaStep(LibraryStep):
    """Kornia works on floats from 0 to 1. A PIL image or a uint8 tensor is rounded back to what it was."""

    @staticmethod
    def makers() -> dict[str, Callable[..., Any]]:
        library = import_extra("kornia.augmentation", "kornia", "A step of Kornia")
        return _subclasses(library, library.AugmentationBase2D) | _subclasses(
            library.auto, library.auto.PolicyAugmentBase
        )

    @property
    def moves_pixels(self) -> bool:
        return not any(base.__name__ == "IntensityAugmentationBase2D" for base in type(self.step).__mro__)

    def __call__(self, image: Any) -> Any:
        is_tensor = isinstance(image, torch.Tensor)
        planes = _one_picture(image) if is_tensor else functional.pil_to_tensor(array_to_image(image))
        result = self.step(functional.to_dtype(planes, torch.float32, scale=True)[None])[0].detach()
        if planes.is_floating_point() or type(self.step).__name__ == "Normalize":
            return result.to(planes.dtype) if planes.is_floating_point() else result
        levels = result.clamp(0, 1).mul(255).round().byte()
        return levels if is_tensor else functional.to_pil_image(levels)


class TimmStep(LibraryStep):
    """Its transforms take PIL images, apart from RandomErasing, which takes a tensor."""

    defaults: ClassVar = {
        "RandomErasing": {"device": "cpu"},
        **{name: {"hparams": {}} for name in _TIMM_TRANSFORMS["auto_augment"]},
    }

    @staticmethod
    def makers() -> dict[str, Callable[..., Any]]:
        load = partial(import_extra, extra="timm", purpose="A step of timm")
        return {
            name: getattr(load(f"timm.data.{file}"), name) for file, names in _TIMM_TRANSFORMS.items() for name in names
        }

    @property
    def moves_pixels(self) -> bool:
        return not self.name.endswith("RandomErasing")

    def __call__(self, image: Any) -> Any:
        is_tensor, wants_tensor = isinstance(image, torch.Tensor), not self.moves_pixels
        if wants_tensor and not is_tensor:
            raise DataError(f"{self} needs a tensor but got a PIL image. Put ToTensor before it.")
        if wants_tensor or not is_tensor:
            return self.step(array_to_image(image))
        if image.dtype != torch.uint8:
            raise DataError(f"{self} works on 8-bit pictures, not on {image.dtype}. Put it before ToTensor or ToDtype.")
        result = self.step(functional.to_pil_image(_one_picture(image)))
        return functional.pil_to_tensor(result) if isinstance(result, Image.Image) else result


def _one_picture(image: torch.Tensor) -> torch.Tensor:
    if image.ndim != 3:
        raise DataError(f"this step takes one picture of [channels, height, width], not {list(image.shape)}")
    return image.as_subclass(torch.Tensor)


LIBRARIES: dict[str, type[LibraryStep]] = {"albumentations": AlbumentationsStep, "kornia": KorniaStep, "timm": TimmStep}
