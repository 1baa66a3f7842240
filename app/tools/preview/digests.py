"""Telling whether a value has changed, also where code has changed it in place."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_64

from mmproc.core.buffers import bytes_of
from mmproc.core.structured.tree import parts_of

_PLAIN = {str, int, float, bool, bytes, type(None)}
_DEEPEST = 12


def value_digest(value: Any) -> int:
    _feed(hasher := xxh3_64(), value, 0, {})
    return hasher.intdigest()


def _feed(hasher: xxh3_64, value: Any, depth: int, seen: dict[int, Any]) -> None:
    """`seen` has the containers so far, since objects may refer to each other."""

    def say(description: Any) -> None:
        hasher.update(ascii(description).encode())

    if isinstance(value, torch.Tensor):
        say((value.dtype, value.shape))
        hasher.update(bytes_of(value.detach().to_dense().cpu().as_subclass(torch.Tensor)).data)
    elif isinstance(value, np.ndarray):
        say((value.dtype, value.shape, value.tolist() if value.dtype.hasobject else None))
        hasher.update(b"" if value.dtype.hasobject else value.tobytes())
    elif isinstance(value, Image.Image):
        say((value.mode, value.size))
        hasher.update(value.tobytes())
    elif type(value) in _PLAIN or (isinstance(value, list | tuple) and set(map(type, value)) <= _PLAIN):
        say(value)
    elif id(value) in seen:
        say("again")
    elif (parts := parts_of(value) or getattr(value, "__dict__", None)) and depth < _DEEPEST:
        seen[id(value)] = value
        say((type(value) in (list, tuple), len(parts)))
        for key, part in parts.items():
            say(key)
            _feed(hasher, part, depth + 1, seen)
    else:
        say(value)
