"""From a YAML list to step objects: torchvision's own, and registered processors."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ...core.build import build_processor
from ...core.errors import ConfigError, config_path, suggest
from ...core.files import PathLike
from ...core.params import check_keys, convert, mend_for, param
from ...core.registry import registry
from .adapters import OnImage, as_transform

_TEXT_PARAMS = {"format", "labels_getter", "clamping_mode", "padding_mode", "value"}
_ENUMS: dict[str, type[enum.Enum]] = {"interpolation": v1.InterpolationMode, "policy": v1.AutoAugmentPolicy}
_PILLOW_CODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_SIZED = {"Resize", "CenterCrop", "RandomCrop", "RandomResizedCrop", "FiveCrop", "TenCrop"}


@dataclass
class StepSpec:
    type: str = param("A torchvision transform, `v2.` and one, or a registered processor.")
    params: dict[str, Any] | list[Any] | None = param("Keyword or positional arguments.", None)


def _classes(module: Any) -> dict[str, type]:
    named = inspect.getmembers(module, inspect.isclass)
    return {name: cls for name, cls in named if not issubclass(cls, enum.Enum) and name != "Transform"}


_V1, _V2 = _classes(v1), _classes(v2)


def native_name(step: Any) -> str | None:
    """The name of a step that is exactly one of torchvision's."""
    name = type(step).__name__
    return name if type(step) in (_V1.get(name), _V2.get(name)) else None


@dataclass
class StepBuilder:
    data_dir: PathLike | None
    training: bool
    with_targets: bool
    """Steps get a dict with boxes or masks, which only v2 can move along with the image."""

    def build_all(self, entries: Any) -> list[Callable[..., Any]]:
        steps = []
        for position, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            with config_path(position):
                step: Any = entry if callable(entry) else self._build(entry)
            if native_name(step) == "Compose":
                steps += step.transforms
            else:
                steps.append(OnImage(step) if self.with_targets and not isinstance(step, v2.Transform) else step)
        return steps

    def _build(self, entry: Any) -> Callable[..., Any]:
        spec = StepSpec(type=entry) if isinstance(entry, str) else convert(entry, StepSpec)
        cls = self._native_class(spec.type)
        if cls is not None:
            with config_path("params"):
                return self._build_native(cls, spec.params or {})
        if spec.type not in registry.processors():
            names = [*_V1, *_V2, *(f"v2.{name}" for name in _V2), *registry.processors()]
            raise ConfigError(f"unknown transform {spec.type!r}.{suggest(spec.type, names)}")
        return as_transform(build_processor(vars(spec), self.data_dir, training=self.training))

    def _native_class(self, name: str) -> type | None:
        if name.startswith("v2."):
            return _V2.get(name.removeprefix("v2."))
        # v2's ToTensor is deprecated, and v1's leaves boxes valid.
        if self.with_targets and name != "ToTensor":
            return _V2.get(name)
        return _V1.get(name) or _V2.get(name)

    def _build_native(self, cls: type, params: dict[str, Any] | list[Any]) -> Any:
        parameters = inspect.signature(cls).parameters
        known = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if isinstance(params, list):
            if len(params) > len(known):
                raise ConfigError(
                    f"{cls.__name__} takes at most {len(known)} values ({', '.join(known)}), got {params}"
                )
            params = dict(zip(known, params, strict=False))
        check_keys(params, known)
        for name, parameter in known.items():
            if parameter.default is parameter.empty and name not in params:
                raise ConfigError(f"is required by {cls.__name__}", name)
        arguments = {}
        for name, value in params.items():
            with config_path(name):
                arguments[name] = self._argument(name, value)
        if cls.__name__ in _SIZED:
            _check_sizes(arguments)
        try:
            return cls(**arguments)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            raise ConfigError(f"{cls.__name__} refuses {params}: {error}") from None

    def _argument(self, name: str, value: Any) -> Any:
        """What YAML cannot spell: nested steps, enums and dtypes."""
        if name == "transforms":
            return self.build_all(value)
        if name in _ENUMS and not isinstance(value, enum.Enum):
            members = {member.value: member for member in _ENUMS[name]}
            text = _PILLOW_CODES.get(value, str(value)) if isinstance(value, int) else str(value)
            return _choose(text.rpartition(".")[2].lower().replace("_", "-"), members)
        if name == "dtype" and isinstance(value, str):
            dtypes = {key: dtype for key, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
            return _choose(value.removeprefix("torch."), dtypes)
        if name == "padding_mode":
            return _choose(value, {mode: mode for mode in ("constant", "edge", "reflect", "symmetric")})
        if name == "p" and isinstance(value, int | float) and not 0 <= value <= 1:
            raise ConfigError(f"is a probability, so it must be from 0 to 1, got {value}")
        if name in _TEXT_PARAMS or name == "mode":
            return value
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str):
                raise ConfigError(f"cannot be text, got {value!r}.{mend_for(item)}")
        # Pillow takes a colour only as a tuple.
        return tuple(value) if name == "fill" and isinstance(value, list) else value


def _choose(name: str, options: dict[str, Any]) -> Any:
    if name not in options:
        raise ConfigError(f"unknown value {name!r}.{suggest(name, options)}")
    return options[name]


def _check_sizes(arguments: dict[str, Any]) -> None:
    """torchvision finds these mistakes only at the first image."""
    size, max_size = arguments["size"], arguments.get("max_size")
    sides = size if isinstance(size, list) else [] if size is None else [size]
    if len(sides) > 2 or not all(type(side) is int and side > 0 for side in sides):
        raise ConfigError(f"must be one or two whole numbers above 0, got {size!r}", "size")
    if max_size is not None and sides and not (type(max_size) is int and len(sides) == 1 and max_size > sides[0]):
        raise ConfigError(f"must be a whole number above a single `size`, got {max_size!r} with {size!r}", "max_size")
