"""Files with a record on each line: JSONL, plain text and parallel text. They are mapped, and parsed on demand."""

import codecs
import json
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from xxhash import xxh3_64_hexdigest

from ...core.errors import DataError
from .records import FileStream, Record, Records, Streamed

_SCAN_BYTES = 1 << 24
_NEWLINE = ord("\n")
NUMBERS_PER_FILE = 1 << 40


class Lines:
    """A file's lines by number, at 4 or 8 bytes of memory each."""

    def __init__(self, path: Path, skip_blank: bool) -> None:
        self.path = path
        self._skip_blank = skip_blank
        self._handle = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._handle)
        self._stamp = self._current_stamp()
        self._bytes = mmap.mmap(self._handle, 0, access=mmap.ACCESS_READ) if self._stamp[0] else b""
        self._bounds = self._find_bounds()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self._skip_blank, self._stamp)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def fingerprint(self) -> str:
        return xxh3_64_hexdigest(self._unchanged())

    def _unchanged(self) -> bytes | mmap.mmap:
        """The file's bytes. Reading a mapped file that has shrunk would kill the process."""
        self.require_unchanged(self._stamp)
        return self._bytes

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._handle)
        return status.st_size, status.st_mtime_ns

    def require_unchanged(self, stamp: tuple[int, int]) -> None:
        if self._current_stamp() != stamp:
            raise RuntimeError(f"{self.path} has changed since the dataset was built. Build it again.")

    def _find_bounds(self) -> np.ndarray:
        """Where each line starts, and where the last ends. A blank line that is skipped joins the one before."""
        data = np.frombuffer(self._bytes, np.uint8)
        dtype = np.uint32 if len(data) < 1 << 32 else np.int64
        first = len(codecs.BOM_UTF8) if self._bytes[:3] == codecs.BOM_UTF8 else 0
        found = [
            np.flatnonzero(data[at : at + _SCAN_BYTES] == _NEWLINE) + at + 1 for at in range(0, len(data), _SCAN_BYTES)
        ]
        starts: np.ndarray = np.concatenate([[first], *found], dtype=dtype, casting="unsafe")
        bounds = np.append(starts[starts < len(data)], dtype(len(data)))
        if not self._skip_blank:
            return bounds
        maybe_blank = np.flatnonzero(data[bounds[:-1]] <= ord(" ")).tolist()
        return np.delete(bounds, [i for i in maybe_blank if self._bytes[bounds[i] : bounds[i + 1]].isspace()])

    def read(self, indices: Sequence[int]) -> list[bytes]:
        return cut_out(self._unchanged(), self._bounds, indices)

    def where(self, index: int) -> str:
        end = int(self._bounds[index])
        before = sum(
            self._unchanged()[at : min(at + _SCAN_BYTES, end)].count(b"\n") for at in range(0, end, _SCAN_BYTES)
        )
        return f"{self.path}, line {before + 1}"


def cut_out(data: bytes | mmap.mmap, bounds: np.ndarray, indices: Sequence[int]) -> list[bytes]:
    chosen = np.array(indices, np.intp)
    return [data[start:end] for start, end in zip(bounds[chosen].tolist(), bounds[chosen + 1].tolist(), strict=True)]


def _reopen(path: Path, skip_blank: bool, stamp: tuple[int, int]) -> Lines:
    lines = Lines(path, skip_blank)
    lines.require_unchanged(stamp)
    return lines


def decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise DataError(f"the text is not UTF-8 ({error.reason})") from None


def parse_record(line: bytes) -> Record:
    """Slower than orjson, but it takes the NaN that Python's json writes, and says what is wrong."""
    try:
        record = json.loads(decode_line(line))
    except json.JSONDecodeError as error:
        raise DataError(f"not valid JSON: {error.msg} at column {error.colno}") from None
    except RecursionError:
        raise DataError("the record is nested too deeply") from None
    if not isinstance(record, dict):
        raise DataError(f"a record must be a JSON object, not {record!r:.60}")
    return record


def parse_records(lines: list[bytes]) -> list[Record]:
    try:
        records: list[Record] = orjson.loads(b"[%b]" % b",".join(lines))
        if len(records) == len(lines) and set(map(type, records)) == {dict}:
            return records
    except orjson.JSONDecodeError:
        pass
    return list(map(parse_record, lines))


class JsonLines(Records):
    def __init__(self, path: Path) -> None:
        self._lines = Lines(path, skip_blank=True)

    def __len__(self) -> int:
        return len(self._lines)

    def read(self, indices: Sequence[int]) -> list[Record]:
        return parse_records(self._lines.read(indices))

    def where(self, index: int) -> str:
        return self._lines.where(index)

    def fingerprint(self) -> str:
        return self._lines.fingerprint()


class TextLines(Records):
    """Line i of each file, under that file's column name. Blank lines count, so that the files stay aligned."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._files = {column: Lines(path, skip_blank=len(paths) == 1) for column, path in paths.items()}
        self._first, *others = self._files.values()
        for lines in others:
            if len(lines) != len(self._first):
                raise DataError(
                    f"{self._first.path} has {len(self._first):,} lines but {lines.path} has {len(lines):,}, "
                    "so they cannot be paired line by line"
                )

    def __len__(self) -> int:
        return len(self._first)

    def read(self, indices: Sequence[int]) -> list[Record]:
        columns = [[decode_line(line).strip() for line in lines.read(indices)] for lines in self._files.values()]
        return [dict(zip(self._files, texts, strict=True)) for texts in zip(*columns, strict=True)]

    def where(self, index: int) -> str:
        return self._first.where(index)

    def fingerprint(self) -> list[str]:
        return [lines.fingerprint() for lines in self._files.values()]


class JsonLinesStream(FileStream):
    def scan(self, shard: int) -> Iterator[Streamed]:
        path = self._paths[shard]
        with path.open("rb") as stream:
            for number, line in enumerate(stream):
                if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
                    yield Streamed(shard * NUMBERS_PER_FILE + number, f"{path}, line {number + 1}", line)

    def parse(self, item: Streamed) -> Record:
        return parse_records([item.raw])[0]
