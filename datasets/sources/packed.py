"""Records that have to be parsed whole, kept as one block of bytes so that forked workers never copy them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from .lines import cut_out, parse_records
from .records import Record, Records


@dataclass
class Listing:
    """What a reader found."""

    records: Iterable[Record]
    place: str
    """Names a record, with `{}` for its number."""
    numbers: Sequence[int] | None = None
    """Each record's number, if they do not simply count from 1. It is read after `records`."""
    default_fields: Mapping[str, str] | None = None


class PackedRecords(Records):
    def __init__(self, reader: Callable[..., Listing], *args: Any) -> None:
        """A copy in another process calls `reader(*args)` again."""
        self._recipe = (reader, *args)
        listing = reader(*args)
        encode = json.JSONEncoder(separators=(",", ":")).encode
        lines = [encode(record).encode() for record in listing.records]
        self._bytes = b"".join(lines)
        self._bounds = np.cumsum([0, *map(len, lines)])
        self._place = listing.place
        self._numbers = None if listing.numbers is None else np.array(listing.numbers)
        self.default_fields = listing.default_fields

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedRecords, self._recipe

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def read(self, indices: Sequence[int]) -> list[Record]:
        return parse_records(cut_out(self._bytes, self._bounds, indices))

    def fingerprint(self) -> str:
        return xxh3_64_hexdigest(self._bytes)

    def where(self, index: int) -> str:
        before, _, after = self._place.rpartition("{}")
        return f"{before}{index + 1 if self._numbers is None else self._numbers[index]}{after}"
