"""CSV and TSV files. Every cell is a string."""

import csv
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from mmproc.core.errors import DataError
from mmproc.datasets.config.entry import Entry
from mmproc.datasets.sources.limits import MAX_CHARACTERS, TOO_LONG
from mmproc.datasets.sources.packed import Listing
from mmproc.datasets.sources.records import Record, folded
from mmproc.datasets.sources.unpacking import decode_utf8, is_gzip, utf8_blocks, utf8_lines

_DELIMITERS = ",;\t|"
_MAX_SNIFFED_CHARACTERS = 2000
_MAX_TITLE_LINES = 20
_HEADER_ADVICE = (
    " If lines such as a title stand above the header, set `skip_rows` to their number."
    " If there is no header, set `column_names`."
)


def read_table(path: Path, entry: Entry) -> Listing:
    """List the rows of a table. A bad row raises at once, unless the config has `on_error: skip`."""
    if is_gzip(path):
        deque(utf8_blocks(path, entry.encoding), maxlen=0)  # Find a damaged or oversized file before parsing it.
    numbers = array("q")

    def records() -> Iterator[Record | DataError]:
        for number, record in scan_table(path, entry):
            if isinstance(record, DataError) and entry.on_error != "skip":
                raise DataError(f"{path}, line {number}: {record}")
            numbers.append(number)
            yield record

    return Listing(records(), f"{path}, line {{}}", numbers, column_advice=_HEADER_ADVICE)


def scan_table(path: Path, entry: Entry) -> Iterator[tuple[int, Record | DataError]]:
    """Yield each row, or the error of a bad row, with the number of the line that it starts on."""
    rows = _rows(path, entry)
    header_line, cells = (0, entry.column_names) if entry.column_names else next(rows, (0, []))
    header = _Header(cells, f"{path}, line {header_line}" if header_line else "`column_names`")
    for number, cells in rows:
        if fault := header.fault_in(cells):
            doubts_header = header_line and number <= header_line + _MAX_TITLE_LINES
            yield number, DataError(f"{fault} Check the row, or `delimiter`.{_HEADER_ADVICE if doubts_header else ''}")
        elif not header.is_repeated_in(cells):
            yield number, header.record(cells)


class _Header:
    def __init__(self, cells: list[str], place: str) -> None:
        self._names, self._place = list(map(folded, cells)), place
        for name, count in Counter(filter(None, self._names)).items():
            if count > 1:
                raise DataError(f"{place}: the header has {count} columns named {name!r}.{_HEADER_ADVICE}")
        self._min_cells = max((i + 1 for i, name in enumerate(self._names) if name), default=0)
        # pandas and R write their row numbers first, under no name.
        self._unnamed = [i for i, name in enumerate(self._names) if i and not name]

    def fault_in(self, cells: list[str]) -> str | None:
        if not self._min_cells <= len(cells) <= len(self._names):
            return f"the row has {len(cells)} cells, but the header ({self._place}) has {len(self._names)}."
        for position in self._unnamed:
            if position < len(cells) and cells[position]:
                return (
                    f"cell {position + 1} holds {cells[position]!r:.40}, but has no name in the header ({self._place})."
                )
        return None

    def is_repeated_in(self, cells: list[str]) -> bool:
        """Whether this row repeats the header, as happens in files that were concatenated."""
        return len(cells) > 1 and cells[-1].lower() == self._names[-1] and list(map(folded, cells)) == self._names

    def record(self, cells: list[str]) -> Record:
        record = dict(zip(self._names, cells, strict=False))
        record.pop("", None)
        return record


def _lines(path: Path, entry: Entry) -> Iterator[str]:
    for number, line in islice(enumerate(utf8_lines(path, entry.encoding), 1), entry.skip_rows, None):
        try:
            yield decode_utf8(line)
        except DataError as error:
            raise DataError(f"{path}, line {number}: {error}") from None


def _rows(path: Path, entry: Entry) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their cells trimmed."""
    lines, start = _lines(path, entry), []
    for line in lines:
        start.append(line)
        if line.strip():
            break
    first = "".join(start[-1:])
    if named := re.fullmatch(r"sep=([,;\t|])\s*", first):  # Excel names the delimiter in such a line.
        start[-1] = ""
    # The csv module has one limit for the whole process, which is too low by default.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    reader = csv.reader(
        chain(start, lines),
        delimiter=entry.delimiter or (named[1] if named else _delimiter(path, first)),
        quoting=csv.QUOTE_MINIMAL if entry.quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = entry.skip_rows + 1
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield number, cells
            number = entry.skip_rows + reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"{TOO_LONG}, or a quote is never closed" if "limit" in str(error) else f"a quote is misplaced ({error})"
        )
        raise DataError(
            f"{path}, line {number}: {cause}. If quotes are plain text here, set `quotes: false`."
        ) from None


def _delimiter(path: Path, first_line: str) -> str:
    """Only the first line is sniffed: the punctuation of captions misleads the sniffer."""
    usual = "\t" if ".tsv" in path.name.lower() else ","
    if usual == "\t" and usual in first_line:
        return usual
    try:
        return csv.Sniffer().sniff(first_line[:_MAX_SNIFFED_CHARACTERS].rstrip("\r\n"), _DELIMITERS).delimiter
    except csv.Error:  # There is only one column.
        return usual
