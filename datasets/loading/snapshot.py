"""Telling whether worker processes still have a true copy of the dataset."""

import pickle
import sys
from types import FunctionType
from typing import Any

import torch
from xxhash import xxh3_64

from ...core.plugins import is_library_file

_MOST_SNAPSHOT_BYTES = 1 << 24
_PLAIN = (bool, int, float, str, list, tuple, dict, set)


class _Snapshot(pickle.Pickler):
    def __init__(self, digest: "_Digest") -> None:
        super().__init__(digest, pickle.HIGHEST_PROTOCOL)
        self.settings: dict[type, list[tuple[str, Any]]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return tuple, ((id(value), value._version),)
        if type(value) not in self.settings:
            self.settings[type(value)] = _class_settings(type(value))
        return NotImplemented


def _class_settings(cls: type) -> list[tuple[str, Any]]:
    """Plain class attributes, and the plain globals that its methods name. A trainer may change them by epoch."""
    found = []
    for base in cls.__mro__:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        if base.__module__.partition(".")[0] in ("builtins", "mmproc") or is_library_file(file):
            continue
        for name, member in vars(base).items():
            names = member.__code__.co_names if isinstance(member, FunctionType) else ()
            found += [(name, member), *((key, member.__globals__.get(key)) for key in names)]
    return [(name, value) for name, value in found if type(value) in _PLAIN and not name.startswith("__")]


class _Digest:
    def __init__(self) -> None:
        self.hash, self._size = xxh3_64(), 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MOST_SNAPSHOT_BYTES:
            raise OverflowError
        self.hash.update(data)


def snapshot_of(job: Any) -> int | None:
    """A hash of its pickle. None if it is large or cannot be pickled, and then the workers start anew."""
    digest = _Digest()
    try:
        pickler = _Snapshot(digest)
        pickler.dump(job)
        pickler.dump(list(pickler.settings.values()))
    except Exception:
        return None
    return digest.hash.intdigest()
