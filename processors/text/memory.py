"""Remembering what was computed for each word, in bounded memory."""

from collections.abc import Callable
from typing import Any

MAX_BYTES = 1 << 25
_LONGEST_WORD = 64
# What a dict entry and its two objects cost beyond their contents.
_OVERHEAD = 160


class WordCache(dict[Any, Any]):
    """`cache[word]` is `compute(word)`. When it is full it starts afresh. Threads may share it."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute
        self._bytes = 0

    def __missing__(self, word: Any) -> Any:
        value = self._compute(word)
        if len(word) <= _LONGEST_WORD:
            if self._bytes > MAX_BYTES:
                self.clear()
                self._bytes = 0
            self._bytes += 4 * len(word) + len(value) + _OVERHEAD
            self[word] = value
        return value
