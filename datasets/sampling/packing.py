"""Choosing which samples share a row of a fixed number of tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterable

import numpy as np

_WINDOW = 1 << 14
"""Samples that are packed together. More would fill the rows little better, and take longer."""
_JITTER = 0.05


def packed_rows(lengths: np.ndarray, capacity: int, rng: np.random.Generator | None) -> list[list[int]]:
    """The positions in `lengths` of each row's samples. The emptiest row is last, and `rng` shuffles the others."""
    rows: list[list[int]] = []
    for start in range(0, len(lengths), _WINDOW):
        carried = rows.pop() if rows else []
        window = np.array([*carried, *range(start, min(start + _WINDOW, len(lengths)))], np.int64)
        own = lengths[window]
        # Without the jitter, a small dataset would have the same rows in every epoch.
        weights = own if rng is None else own * rng.uniform(1 - _JITTER, 1 + _JITTER, len(own))
        longest_first = window[np.argsort(-weights, kind="stable")]
        rows += _best_fit(longest_first.tolist(), lengths[longest_first].tolist(), capacity)
    if rng is None:
        return sorted(map(sorted, rows[:-1])) + list(map(sorted, rows[-1:]))
    return [sorted(rows[number]) for number in rng.permutation(max(len(rows) - 1, 0))] + rows[-1:]


def _best_fit(positions: list[int], lengths: list[int], capacity: int) -> list[list[int]]:
    """Put each sample into the fullest row that has room for it. Returns the rows from the fullest to the emptiest."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for position, length in zip(positions, lengths, strict=True):
        place = bisect_left(rooms, (length, 0))
        room, number = rooms.pop(place) if place < len(rooms) else (capacity, len(rows))
        if number == len(rows):
            rows.append([])
        rows[number].append(position)
        insort(rooms, (room - length, number))
    return [rows[number] for _, number in rooms]


def rows_in_order(lengths: Iterable[int], capacity: int) -> list[list[int]]:
    """Fill row after row. Samples in the order of their planned rows need no more rows this way than were planned."""
    rows: list[list[int]] = []
    room = -1
    for position, length in enumerate(lengths):
        if length > room:
            rows.append([])
            room = capacity
        rows[-1].append(position)
        room -= length
    return rows
