"""Telling whether worker processes still have a true copy of the dataset."""

import pickle
from typing import Any

import torch
from xxhash import xxh3_64

_MOST_SNAPSHOT_BYTES = 1 << 24


class _Snapshot(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return tuple, ((id(value), value._version),)
        return NotImplemented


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
        _Snapshot(digest, pickle.HIGHEST_PROTOCOL).dump(job)
    except Exception:
        return None
    return digest.hash.intdigest()
