"""Records that have to be parsed whole, kept as one block of bytes so that forked workers never copy them."""

import io
import json
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
from xxhash import xxh3_64_hexdigest

from mmproc.core.errors import DataError
from .parsing import Slices, is_plain, parse_records
from .records import Record, Records, reopen


@dataclass
class Listing:
    """The records that a reader found in a file, with what is needed to name them in errors."""

    records: Iterable[Record | DataError]
    """An error stands for a bad record, and is raised when that record is read."""
    place: str
    """Names a record, with `{}` for its number."""
    numbers: Sequence[int] | None = None
    """Each record's number, if they do not simply count from 1. It is read after `records`."""
    default_fields: Mapping[str, str] | None = None
    column_advice: str = ""
    size_columns: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    labels: list[str] | None = None


class PackedRecords(Records):
    """The records of `reader(*args)`, stored as JSON in one block of bytes.

    Pickling stores only `reader` and `args`, so a copy in another process reads the file again.
    """

    def __init__(self, reader: Callable[..., Listing], *args: Any) -> None:
        self._arguments = (reader, *args)
        listing = reader(*args)
        self._faults: dict[int, str] = {}
        block, bounds = io.BytesIO(), array("q", [0])
        for index, record in enumerate(listing.records):
            if isinstance(record, DataError):
                self._faults[index] = str(record)
            else:
                block.write(_encoded(record))
            bounds.append(block.tell())
        self._slices = Slices(block.getvalue(), np.array(bounds))
        self._plain = is_plain(self._slices)
        self._place = listing.place
        self._numbers = None if listing.numbers is None else np.array(listing.numbers)
        self.default_fields, self.column_advice = listing.default_fields, listing.column_advice
        self.size_columns, self.labels = listing.size_columns, listing.labels

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (PackedRecords, self._arguments, self._arguments[1], self.fingerprint())

    def __len__(self) -> int:
        return len(self._slices)

    def read(self, indices: Sequence[int]) -> list[Record]:
        for index in self._faults.keys() & indices if self._faults else ():
            raise DataError(self._faults[index])
        return parse_records(self._slices.read(indices), self._plain)

    def fingerprint(self) -> str:
        return xxh3_64_hexdigest(self._slices.data)

    def where(self, index: int) -> str:
        before, _, after = self._place.rpartition("{}")
        return f"{before}{index + 1 if self._numbers is None else self._numbers[index]}{after}"


def _encoded(record: Record) -> bytes:
    """The record as JSON. It falls back on `json`, since orjson refuses numbers past 64 bits and writes NaN as null."""
    with suppress(orjson.JSONEncodeError):
        if b"null" not in (encoded := orjson.dumps(record)):
            return encoded
    return json.dumps(record, separators=(",", ":")).encode()
