"""Going through things in groups, and through the values of a config."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Any, TypeVar

Value = TypeVar("Value")


def groups_of(items: Iterable[Value], size: int) -> Iterator[list[Value]]:
    """The items in lists of `size`. The last list may be shorter."""
    items = iter(items)
    while group := list(islice(items, size)):
        yield group


def grouped(items: list[Any], counts: list[int]) -> list[list[Any]]:
    return [items[begin:end] for begin, end in pairwise(accumulate(counts, initial=0))]


def leaves(value: Any) -> Iterator[Any]:
    """The values at any depth of a config's dicts and lists."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value
