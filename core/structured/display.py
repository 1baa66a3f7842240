"""Readable summaries of batches, for `repr` and the command line."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .tree import Node, is_per_sample, parts_of

_MAX_SHOWN = 8


def shape_and_type(value: Any) -> tuple[str, str]:
    """Return the shape and the type of `value` as text. The shape is empty if it has none."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(list(value.shape)), str(value.dtype).removeprefix("torch.")
    if is_per_sample(value):
        return f"[{len(value)}]", f"list of {type(value[0]).__name__}" if value else "list"
    settings = value._settings() if isinstance(value, Node) else {}
    shown = ", ".join(f"{name}={setting!r}" for name, setting in settings.items() if setting)
    return "", type(value).__name__ + (f"({shown})" if shown else "")


def branches(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and parts of `value` that are shown on lines of their own."""
    parts = None if is_per_sample(value) else parts_of(value)
    return [] if parts is None else list(parts.items())


def tree_text(value: Any) -> str:
    """Describe `value` as an indented tree, with one line for each part."""
    return "\n".join(_lines(value, ""))


def _lines(value: Any, label: str) -> Iterator[str]:
    yield label + _summary(value)
    for key, part in branches(value):
        yield from (f"  {line}" for line in _lines(part, f"{key}: "))


def _summary(value: Any) -> str:
    if value is None or isinstance(value, str | int | float):
        return f"{value!r:.80}"
    shape, kind = shape_and_type(value)
    text = f"{kind} {shape}".strip()
    if type(value) is not torch.Tensor:
        return text
    if not value.is_cpu:
        return f"{text} on {value.device}"
    is_short = value.layout == torch.strided and 0 < value.numel() <= _MAX_SHOWN
    return f"{text} = {value.tolist()}" if is_short and not value.is_floating_point() else text
