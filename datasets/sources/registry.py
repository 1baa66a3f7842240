"""The table of annotation formats. A new format is a file in `formats/` and a row here."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mmproc.core.errors import ConfigError, DataError, suggest
from mmproc.datasets.config.entry import Entry
from mmproc.datasets.sources.formats.json_files import read_json
from mmproc.datasets.sources.formats.lines import JsonLines, TextLines, scan_json_lines
from mmproc.datasets.sources.formats.parquet import ParquetRecords, scan_parquet
from mmproc.datasets.sources.formats.tables import read_table, scan_table
from .packed import PackedRecords
from .parsing import parse_records
from .records import NUMBERS_PER_FILE, FileStream, Record, Records, Streamed
from .unpacking import is_gzip

Scan = Callable[[Path, Entry], Iterator[tuple[int, Record | bytes | DataError]]]
"""Yields each record with its number, from 1. A record is a mapping, JSON bytes, or the error that it caused."""
TABLE_OPTIONS = ("skip_rows", "delimiter", "column_names", "quotes")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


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


class Format(NamedTuple):
    """How to read files of one kind."""

    open: Callable[[Path, Entry], Records]
    """Gives the records of one file, by index."""
    scan: Scan | None = None
    """Gives them front to back, for `stream: true`."""
    unit: str = "line"
    """The word in messages for what `scan` numbers."""
    options: tuple[str, ...] = ()
    """The options in TABLE_OPTIONS that it takes."""
    may_be_gzipped: bool = True
    """It reads through `unpacking.py`, so its files may end in `.gz`."""


_JSON_LINES = Format(JsonLines, scan_json_lines, options=("skip_rows",))
_TABLE = Format(partial(PackedRecords, read_table), scan_table, options=TABLE_OPTIONS)
FORMATS = {
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": Format(partial(PackedRecords, read_json)),
    ".csv": _TABLE,
    ".tsv": _TABLE,
    ".txt": Format(lambda path, entry: TextLines({"text": path}, entry), options=("skip_rows",)),
    ".parquet": Format(ParquetRecords, scan_parquet, "row", may_be_gzipped=False),
}
_CONVERT_IMDB = (
    "is NumPy's format, in which records are pickled. Pickles can run code and are never loaded. If you trust the "
    "file, convert it to JSONL: for each record in np.load(path, allow_pickle=True), after the header that an MMF "
    "imdb starts with, write the line json.dumps(record, default=lambda array: array.tolist())"
)


def format_of(path: Path) -> Format:
    """The format of a file, by its suffix."""
    suffix = "".join(path.suffixes[-2 if is_gzip(path) else -1 :]).lower()
    if suffix == ".npy":
        raise ConfigError(f"{path} {_CONVERT_IMDB}")
    found = FORMATS.get(suffix.removesuffix(".gz"))
    if found is None or (is_gzip(path) and not found.may_be_gzipped):
        known = [*FORMATS, *TAR_SUFFIXES]
        raise ConfigError(f"cannot tell the format of {path} from {suffix!r}.{suggest(suffix, known)}")
    return found


def scan_of(path: Path) -> tuple[Scan, str]:
    """The function that streams this file, and the word for what it numbers."""
    if (found := format_of(path)).scan is None:
        streamable = ", ".join(suffix for suffix, each in FORMATS.items() if each.scan)
        raise ConfigError(f"only {streamable} files and tar shards can be streamed, not {path}")
    return found.scan, found.unit
