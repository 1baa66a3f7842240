"""Parquet files. A row cannot be read alone from one, so they are unpacked once into Arrow's flat form."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import IO, Any

from xxhash import xxh3_64

from mmproc.core.errors import DataError
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.config.entry import Entry
from mmproc.datasets.sources.limits import MAX_CHARACTERS, TOO_LONG, check_expansion
from mmproc.datasets.sources.records import Record, Records, Seek, reopen
from mmproc.datasets.sources.unpacking import mapped_copy

_ROWS_CHUNK_SIZE = 256
_BLOCK_BYTES = 1 << 24


class ParquetRecords(Records):
    """The rows of a Parquet file, read from an uncompressed copy in a mapped temporary file."""

    def __init__(self, path: AnyPath, entry: Entry) -> None:
        import pyarrow as pa

        self._path, self._entry = path, entry
        self._fingerprint = storage.checksum(path, xxh3_64)
        flat = mapped_copy(path, lambda copy: unpack(path, copy))
        self._blocks = list(pa.ipc.open_stream(pa.py_buffer(flat))) if flat else []
        self._starts = list(accumulate(map(len, self._blocks), initial=0))

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (ParquetRecords, (self._path, self._entry), self._path, self._fingerprint)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, indices: Sequence[int]) -> list[Record]:
        import pyarrow as pa

        # Table.take would first copy all the blocks into one.
        rows = []
        for index in indices:
            block = bisect_right(self._starts, index) - 1
            rows.append(self._blocks[block].slice(index - self._starts[block], 1))
        return _records(pa.Table.from_batches(rows).combine_chunks()) if rows else []

    def where(self, index: int) -> str:
        return f"{self._path}, row {index + 1}"

    def fingerprint(self) -> str:
        return self._fingerprint


def scan_parquet(path: AnyPath, entry: Entry, seek: Seek) -> Iterator[tuple[int, Record | DataError, int]]:
    """Yield each row with its number. A row that cannot be read is yielded as its error."""
    for first, batch in batches_from(path, seek.number):
        yield from ((number, record, 0) for number, record in enumerate(_records_or_faults(batch), first + 1))


def batches_from(path: AnyPath, row: int) -> Iterator[tuple[int, Any]]:
    """The record batches from the one that holds `row` on, each with the number of its first row."""
    first = 0
    for batch in batches_of(path):
        if first + len(batch) > row:
            yield first, batch
        first += len(batch)


def _records_or_faults(batch: Any) -> Sequence[Record | DataError]:
    try:
        return _records(batch)
    except DataError as error:
        if len(batch) == 1:
            return [error]
    return [_records_or_faults(batch.slice(row, 1))[0] for row in range(len(batch))]


def _records(rows: Any) -> list[Record]:
    try:
        records: list[Record] = rows.to_pylist()
    except (ValueError, OverflowError) as error:
        raise DataError(f"a value cannot be read: {error}") from None
    if rows.nbytes > MAX_CHARACTERS and _longest_text(records) > MAX_CHARACTERS:
        raise DataError(TOO_LONG)
    return records


def _longest_text(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return max(map(_longest_text, value.values() if isinstance(value, dict) else value), default=0)
    return len(value) if isinstance(value, str) else 0


def unreadable(path: AnyPath, error: Exception) -> DataError:
    """The DataError for a file that Arrow failed to read with `error`."""
    return DataError(f"{path} is cut short, damaged or no Parquet file: {error}")


def batches_of(path: AnyPath) -> Iterator[Any]:
    """Yield the file's rows as Arrow record batches, checking checksums and how far the data expands."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    size, rows, unpacked = storage.signature(path).size, 0, 0
    try:
        with pq.ParquetFile(storage.for_arrow(path), page_checksum_verification=True, pre_buffer=False) as file:
            for name, count in Counter(file.schema_arrow.names).items():
                if count > 1:
                    raise DataError(f"{path} has {count} columns named {name!r}")
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_expansion(path, sum(group.total_byte_size for group in groups), size)
            for batch in map(_without_dictionaries, file.iter_batches(_ROWS_CHUNK_SIZE, use_threads=False)):
                # The sizes in the footer count a repeated value once.
                rows, unpacked = rows + len(batch), unpacked + batch.nbytes
                check_expansion(path, unpacked, size * rows // max(file.metadata.num_rows, 1))
                yield batch
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise unreadable(path, error) from None


def _without_dictionaries(batch: Any) -> Any:
    """Decode categorical columns. Each batch carries all the categories, which would be copied with every row."""
    import pyarrow as pa

    if not any(map(pa.types.is_dictionary, batch.schema.types)):
        return batch
    columns = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
    return pa.record_batch(columns, names=batch.schema.names)


def _blocks(path: AnyPath) -> Iterator[list[Any]]:
    block, size = [], 0
    for batch in batches_of(path):
        block.append(batch)
        if (size := size + batch.nbytes) >= _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


def unpack(path: AnyPath, copy: IO[bytes]) -> None:
    """Write the rows of the file `path` to `copy`, as an uncompressed Arrow stream."""
    import pyarrow as pa

    writer = None
    for block in _blocks(path):
        writer = writer or pa.ipc.new_stream(copy, block[0].schema)
        writer.write_table(pa.Table.from_batches(block).combine_chunks())
    if writer:
        writer.close()
