"""How large a record may be. Past these limits a file is damaged or of another kind, and would use up the memory."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmproc.core.errors import DataError

MAX_RECORD_BYTES = 64 << 20
MAX_SHARD_FILE_BYTES = 1 << 30
MAX_JSON_BYTES = 2 << 30
MAX_DEPTH = 100
MAX_CHARACTERS = 10_000_000
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 128 << 20
"""A compressed file may unpack to this much, however small it is."""

TOO_DEEP = f"the record is nested more deeply than the limit of {MAX_DEPTH} levels"
TOO_LONG = f"a text is longer than the limit of {MAX_CHARACTERS:,} characters"


def check_size(size: int, most: int = MAX_RECORD_BYTES, what: str = "the record") -> None:
    if size > most:
        raise DataError(f"{what} is larger than the limit of {most >> 20:,} MiB")


def check_expansion(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed):
        raise DataError(
            f"{path} unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            "If that is right, store it uncompressed, and a Parquet file without dictionaries."
        )


def check_content(records: Sequence[Any], size: int) -> None:
    """Refuse deep nesting and long texts in JSON values. None took more than `size` bytes, which may rule both out."""
    if size <= 2 * MAX_DEPTH:
        return
    level = records
    for _ in range(MAX_DEPTH + 1):
        if size > MAX_CHARACTERS and any(type(value) is str and len(value) > MAX_CHARACTERS for value in level):
            raise DataError(TOO_LONG)
        # The values of all the lists and dicts in one call, many times faster than a loop.
        if not (level := gc.get_referents(*level)):
            return
    raise DataError(TOO_DEEP)
