"""Compiling a pixel loop when a chain first needs it."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numba
from numba import types

FLAT = types.Array(types.uint8, 1, "C", readonly=True)
"""Pixels end to end, with their channels side by side."""
PIXELS = types.Array(types.uint8, 3, "C", readonly=True)
"""[height, width, channels]"""

# NumPy's rule for a division by zero needs no branch, which would keep a loop from being vectorised.
inlined = numba.njit(inline="always", error_model="numpy")


class Kernel:
    """A `function` that is compiled for one `signature`, or read from Numba's cache. It releases the GIL."""

    def __init__(self, signature: tuple[Any, ...], function: Callable[..., Any]) -> None:
        self._signature, self._function = signature, function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        compile_it = partial(numba.njit, [self._signature], nogil=True, error_model="numpy")
        try:
            return compile_it(cache=True)(self._function)
        except (RuntimeError, OSError):  # Neither the install nor the user's cache folder is writable.
            return compile_it()(self._function)

    def __call__(self, *args: Any) -> Any:
        return self.compiled(*args)


def kernel(*signature: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Makes a Kernel of a function whose arguments have these types."""
    return partial(Kernel, signature)


def compile_now(kernels: Iterable[Kernel]) -> None:
    for each in kernels:
        each.compiled  # noqa: B018
