"""Going through things in groups, and through the values of a config."""

from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from pathlib import PurePath
from typing import Any, TypeVar

Item = TypeVar("Item")


def groups_of(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """The last may be shorter."""
    items = iter(items)
    while group := list(islice(items, size)):
        yield group


def keyed_strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string or path at any depth, with the nearest key above it."""
    if isinstance(value, str | PurePath):
        yield key, str(value)
    elif isinstance(value, dict | list | tuple):
        for inner, item in value.items() if isinstance(value, dict) else zip(repeat(key), value):
            yield from keyed_strings(item, str(inner))


def strings_in(value: Any) -> set[str]:
    return {text for _, text in keyed_strings(value)}
