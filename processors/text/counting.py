"""Vocabularies that have no file yet. `mmproc vocab` builds processors on them, to count what those look up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

PREFIX = "counted://"
"""A `vocab_file` that starts with this names no file, but the key under which its look-ups are counted."""
ANY_WORD = "<word>"
"""The one ordinary entry of such a vocabulary. Every word gets its index."""

_lookups: ContextVar[defaultdict[str, list[str]] | None] = ContextVar("lookups", default=None)


@contextmanager
def collecting_lookups() -> Iterator[defaultdict[str, list[str]]]:
    """The words that are looked up inside the block, by key."""
    token = _lookups.set(found := defaultdict[str, list[str]](list))
    try:
        yield found
    finally:
        _lookups.reset(token)


def counting_key(vocab_file: str | None) -> str | None:
    return vocab_file.removeprefix(PREFIX) if vocab_file and vocab_file.startswith(PREFIX) else None


def count_lookups(key: str | None, words: Iterable[str]) -> None:
    """Without a key, as in a vocabulary that has a file, it does nothing."""
    if key is not None and (found := _lookups.get()) is not None:
        found[key] += words


class CountingIndex(dict[str, int]):
    """Knows every word, as a vocabulary of the whole dataset would. With a `key`, it counts each look-up."""

    def __init__(self, index: Mapping[str, int], key: str | None = None) -> None:
        super().__init__(index.items())
        self._key, self._any_word = key, super().__getitem__(ANY_WORD)

    def __contains__(self, word: object) -> bool:
        return True

    def get(self, word: str, default: Any = None) -> int:
        count_lookups(self._key, (word,))
        return dict.get(self, word, self._any_word)

    __getitem__ = get
