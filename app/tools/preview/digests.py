"""Telling whether a value has changed, also where code has changed it in place."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_64

from mmproc.core.buffers import bytes_of
from mmproc.core.structured.tree import parts_of

_PLAIN = {str, int, float, bool, bytes, type(None)}
_MAX_DEPTH = 12


def value_digest(value: Any) -> int:
    """A hash of the content of any value, including objects that `core.encoding` cannot store."""
    _feed(hasher := xxh3_64(), value, 0, {})
    return hasher.intdigest()


def _feed(hasher: xxh3_64, value: Any, depth: int, seen: dict[int, Any]) -> None:
    """Add `value` to the hash. `seen` has the containers so far, since objects may refer to each other."""

    def add(description: Any) -> None:
        hasher.update(ascii(description).encode())

    if isinstance(value, torch.Tensor):
        add((value.dtype, value.shape))
        hasher.update(bytes_of(value.detach().to_dense().cpu().as_subclass(torch.Tensor)).data)
    elif isinstance(value, np.ndarray):
        add((value.dtype, value.shape, value.tolist() if value.dtype.hasobject else None))
        hasher.update(b"" if value.dtype.hasobject else value.tobytes())
    elif isinstance(value, Image.Image):
        add((value.mode, value.size))
        hasher.update(value.tobytes())
    elif type(value) in _PLAIN or (isinstance(value, list | tuple) and set(map(type, value)) <= _PLAIN):
        add(value)
    elif id(value) in seen:
        add("again")
    elif (parts := parts_of(value) or getattr(value, "__dict__", None)) and depth < _MAX_DEPTH:
        seen[id(value)] = value
        add((type(value) in (list, tuple), len(parts)))
        for key, part in parts.items():
            add(key)
            _feed(hasher, part, depth + 1, seen)
    else:
        add(value)
