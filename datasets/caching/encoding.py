"""Results as bytes, without pickle: a JSON description, followed by the raw arrays."""

import json
import struct
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...core.sample import Sample

_LENGTH = struct.Struct("<Q")
_SHAPE = struct.Struct("<3Q")
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, type] = {"dict": dict, "Sample": Sample}


class NotStorable(Exception):
    """The value would not come back exactly as it is."""


def encode_pixels(pixels: np.ndarray) -> list[Any]:
    return [_SHAPE.pack(*pixels.shape), np.ascontiguousarray(pixels)]


def decode_pixels(data: memoryview) -> np.ndarray:
    """With no copy."""
    return np.ndarray(_SHAPE.unpack_from(data), np.uint8, data, _SHAPE.size)


def encode(value: Any) -> bytes:
    blocks: list[bytes] = []
    description = json.dumps([_describe(value, blocks), list(map(len, blocks))]).encode()
    return b"".join([_LENGTH.pack(len(description)), description, *blocks])


def decode(data: memoryview) -> Any:
    (length,) = _LENGTH.unpack_from(data)
    description, sizes = json.loads(bytes(data[_LENGTH.size : _LENGTH.size + length]))
    blocks, at = [], _LENGTH.size + length
    for size in sizes:
        blocks.append(bytearray(data[at : at + size]))
        at += size
    return _rebuild(description, iter(blocks))


def _describe(value: Any, blocks: list[bytes]) -> Any:
    """Plain values stand for themselves. Anything else is a list that starts with its kind."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind in _CONTAINERS.values():
        return [kind.__name__, [_describe(item, blocks) for item in value]]
    if kind in _MAPPINGS.values():
        return [
            kind.__name__,
            [[_describe(key, blocks), _describe(item, blocks)] for key, item in value.items()],
        ]
    if kind is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.requires_grad:
        blocks.append(value.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if value.numel() else b"")
        return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        blocks.append(value.tobytes())
        return ["array" if kind is np.ndarray else "scalar", value.dtype.str, list(value.shape)]
    if kind is Image.Image and value.mode in ("L", "RGB", "RGBA"):
        blocks.append(value.tobytes())
        return ["image", value.mode, list(value.size)]
    raise NotStorable(kind.__name__)


def _rebuild(description: Any, blocks: Any) -> Any:
    if not isinstance(description, list):
        return description
    kind, *details = description
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]([_rebuild(item, blocks) for item in details[0]])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_rebuild(key, blocks): _rebuild(item, blocks) for key, item in details[0]})
    form, shape = details
    block = next(blocks)
    if kind == "image":
        return Image.frombytes(form, tuple(shape), bytes(block))
    if kind == "tensor":
        dtype = getattr(torch, form)
        return torch.frombuffer(block, dtype=dtype).view(shape) if block else torch.empty(shape, dtype=dtype)
    array = np.frombuffer(block, form).reshape(shape)
    return array if kind == "array" else array[()]
