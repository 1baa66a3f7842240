"""Records as JSON in one block of bytes: cutting them out, and parsing them."""

import json
import mmap
from collections.abc import Sequence

import numpy as np
import orjson

from ...core.errors import DataError
from .limits import MOST_RECORD_BYTES, TOO_DEEP, check_content, check_size
from .records import Record
from .unpacking import decode

# Every digit becomes 0, and everything that can stand before a number a comma.
_OUTLINE = bytes.maketrans(b"-123456789:[ \t\r", b"0000000000,,,,,")
_PAST_64_BITS = b"," + b"0" * 20


class Slices:
    """Piece i of `data` runs from `bounds[i]` to `bounds[i + 1]`."""

    def __init__(self, data: bytes | mmap.mmap, bounds: np.ndarray) -> None:
        self.data, self.bounds = data, bounds
        self.longest = int(np.diff(bounds).max(initial=0))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def read(self, indices: Sequence[int]) -> list[bytes]:
        data, chosen = self.data, np.array(indices, np.intp)
        starts, ends = self.bounds[chosen], self.bounds[1:][chosen]
        if self.longest > MOST_RECORD_BYTES:
            check_size((ends - starts).max(initial=0))
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def parse_json(text: str) -> object:
    """Slower than orjson, but it takes the NaN that Python's json writes, and keeps whole numbers of any size."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"not valid JSON: {error.msg} at column {error.colno}") from error
    except ValueError as error:  # a number of thousands of digits
        raise DataError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise DataError(TOO_DEEP) from None


def _parse_record(line: bytes) -> Record:
    record = parse_json(decode(line))
    if not isinstance(record, dict):
        raise DataError(f"a record must be a JSON object, not {record!r:.60}")
    return record


def _parse_quickly(lines: list[bytes]) -> list[Record] | None:
    text = b"[%b]" % b",".join(lines)
    if _PAST_64_BITS in text.translate(_OUTLINE):  # orjson would round such a number to a float.
        return None
    try:
        records: list[Record] = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    return records if len(records) == len(lines) and set(map(type, records)) == {dict} else None


def parse_records(lines: list[bytes], longest: int) -> list[Record]:
    """No line has more than `longest` bytes."""
    records = _parse_quickly(lines) or list(map(_parse_record, lines))
    check_content(records, longest)
    return records
