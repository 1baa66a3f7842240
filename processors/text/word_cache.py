"""A cache of bounded size for values that are computed per word."""

from collections.abc import Callable
from typing import Any

MAX_BYTES = 1 << 25
_MAX_WORD_LENGTH = 64
# What a dict entry and its two objects cost beyond their contents.
_OVERHEAD = 160


class WordCache(dict[Any, Any]):
    """`cache[word]` is `compute(word)`. The cache is emptied when it is full. Threads may share it."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute
        self._bytes = 0

    def __missing__(self, word: Any) -> Any:
        value = self._compute(word)
        if len(word) <= _MAX_WORD_LENGTH:
            if self._bytes > MAX_BYTES:
                self.clear()
                self._bytes = 0
            self._bytes += 4 * len(word) + len(value) + _OVERHEAD
            self[word] = value
        return value
