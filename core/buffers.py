"""Memory for large batch tensors.

Touching fresh pages costs more than writing the pixels does, so a loader lends out blocks and takes each back
when the last tensor on it is gone. A batch that the user keeps is therefore never overwritten.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np
import torch

LARGE = 1 << 18
"""Bytes from which a tensor is worth a block of its own."""

allocator: ContextVar[Callable[[int], np.ndarray] | None] = ContextVar("allocator", default=None)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty`. Inside a loader, the tensor lies where the batch will be read from."""
    size = math.prod(shape) * dtype.itemsize
    allocate = allocator.get()
    if allocate is None or size < LARGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(allocate(size)).view(dtype).view(tuple(shape))


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's bytes in row-major order. A contiguous tensor is not copied."""
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous with any stride, but cannot be viewed as bytes with it.
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()


def suits(block_size: int, size: int) -> bool:
    return size <= block_size <= 4 * size


class BufferPool:
    """Blocks of this process's own memory. Safe in threads, since each deque operation is atomic."""

    def __init__(self, max_idle: int) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=max_idle)

    def __call__(self, size: int) -> np.ndarray:
        block = self._take(size)
        loan = block[:size]
        weakref.finalize(loan, self._idle.append, block).atexit = False
        return loan

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            try:
                block = self._idle.pop()
            except IndexError:
                break
            if suits(len(block), size):
                return block
            self._idle.appendleft(block)
        # Not NumPy's, which asks for huge pages. In a virtual machine those took six times as long to touch.
        return torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
