"""torchvision's own transforms, by name."""

import enum
import inspect
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2


def transform_classes(module: Any) -> dict[str, type]:
    """Return the transform classes of `module` by name."""
    named = inspect.getmembers(module, inspect.isclass)
    return {name: cls for name, cls in named if not issubclass(cls, enum.Enum) and name != "Transform"}


V1, V2 = transform_classes(v1), transform_classes(v2)


def native_name(step: Any) -> str | None:
    """Return the class name of `step` if it is one of torchvision's transforms, and not a subclass. Otherwise None."""
    name = type(step).__name__
    return name if type(step) in (V1.get(name), V2.get(name)) else None
