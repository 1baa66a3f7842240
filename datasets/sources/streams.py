"""Annotation files read front to back, under `stream: true`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mmproc.core.errors import DataError
from mmproc.datasets.config.entry import Entry
from .parsing import parse_records
from .records import NUMBERS_PER_FILE, FileStream, Record, Streamed

Scan = Callable[[Path, Entry], Iterator[tuple[int, Record | bytes | DataError]]]
"""Yields each record with its number, from 1. A record is a mapping, JSON bytes, or the error that it caused."""


class RecordStream(FileStream):
    """Streams the files `paths`. For each, `scans` has its reader and the unit of its numbers, such as "line"."""

    def __init__(self, paths: Sequence[Path], scans: Sequence[tuple[Scan, str]], entry: Entry) -> None:
        super().__init__(paths)
        self._scans, self._entry = scans, entry

    def scan(self, shard: int) -> Iterator[Streamed]:
        path, (scan, unit) = self.paths[shard], self._scans[shard]
        for number, raw in scan(path, self._entry):
            yield Streamed(shard * NUMBERS_PER_FILE + number - 1, f"{path}, {unit} {number}", raw)

    def parse(self, item: Streamed) -> Record:
        if isinstance(item.raw, DataError):
            raise DataError(str(item.raw))
        return parse_records([item.raw])[0] if isinstance(item.raw, bytes) else item.raw
