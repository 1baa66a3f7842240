"""The shards of an export, read back as the samples that were written."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from mmproc.core.errors import DataError
from mmproc.core.layout import BatchLayout
from mmproc.core.remote.paths import RemotePath
from mmproc.core.remote.reading import read_ahead
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.sources.file_stream import FileStream
from mmproc.datasets.sources.formats.parquet import batches_from, unpack
from mmproc.datasets.sources.records import NUMBERS_PER_FILE, Record, Records, Seek, Streamed, file_changed, reopen
from mmproc.datasets.sources.unpacking import mapped_copy
from .shard import ShardRows, footer_of, image_columns, layout_of, recipe_of

_MAX_FOOTERS = 256


def are_shards(paths: Sequence[AnyPath]) -> bool:
    """Whether the files are shards of an export. Raises if only some are."""
    paths = paths[:1] if isinstance(paths[0], RemotePath) else paths  # Each would take a request.
    ours = [path for path in paths if path.suffix.lower() == ".parquet" and recipe_of(footer_of(path), path)]
    if ours and len(ours) < len(paths):
        raise DataError(f"{ours[0]} holds processed samples, so it cannot be read together with files of raw records")
    return bool(ours)


class ExportedRecords(Records):
    """An export's samples by index. Large ones are read from their shards, small ones from one unpacked copy."""

    image_fields = ()

    def __init__(self, paths: Sequence[AnyPath]) -> None:
        self.paths = paths
        self._fingerprint, sizes, packed, images = [], [], [], dict[str, bool]()
        self.batch_layout = BatchLayout()
        for path in paths:
            footer = footer_of(path)
            self.batch_layout = BatchLayout.merged([self.batch_layout, layout_of(footer)])
            self._fingerprint.append((recipe_of(footer, path), path.name, footer.num_rows))
            sizes.append(footer.num_rows)
            images.update(image_columns(footer))
            if footer.num_row_groups < footer.num_rows:
                packed.append(path)
        self.image_columns, self.maybe_masks = sorted(images), list(filter(images.get, images))
        self._file_starts = list(accumulate(sizes, initial=0))
        unpacked = _unpacked(packed)
        self._blocks: list[Any] = []
        lengths: list[int] = []
        for path, size in zip(paths, sizes, strict=True):
            self._blocks += map(ShardRows, unpacked[path]) if path in unpacked else [_InPlace(path)]
            lengths += map(len, unpacked[path]) if path in unpacked else [size]
        self._starts = list(accumulate(lengths, initial=0))

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (ExportedRecords, (self.paths,), self.paths[0].parent, self._fingerprint)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, indices: Sequence[int]) -> list[Record]:
        blocks = [bisect_right(self._starts, index) - 1 for index in indices]
        return [self._blocks[block][index - self._starts[block]] for block, index in zip(blocks, indices, strict=True)]

    def where(self, index: int) -> str:
        file = bisect_right(self._file_starts, index) - 1
        return f"{self.paths[file]}, row {index - self._file_starts[file] + 1}"

    def fingerprint(self) -> Any:
        return self._fingerprint


def _unpacked(paths: list[AnyPath]) -> dict[AnyPath, list[pa.RecordBatch]]:
    """Unpack all the shards into one mapped file, because each mapping holds a file descriptor."""
    ends = [0]

    def write(copy: IO[bytes]) -> None:
        for path in read_ahead(paths):
            unpack(path, copy)
            ends.append(copy.tell())

    flat = pa.py_buffer(mapped_copy(paths[0].parent, write) if paths else b"")
    return {path: list(pa.ipc.open_stream(flat[ends[i] : ends[i + 1]])) for i, path in enumerate(paths)}


class _InPlace:
    """A shard with a row group for each sample."""

    def __init__(self, path: AnyPath) -> None:
        self._path, self._signature = path, storage.signature(path)[:2]

    def __getitem__(self, row: int) -> Record:
        if storage.signature(self._path)[:2] != self._signature:
            raise file_changed(self._path)
        footer = _cached_footer(self._path, self._signature)
        try:
            with pq.ParquetFile(
                storage.for_arrow(self._path), metadata=footer, pre_buffer=False, page_checksum_verification=True
            ) as file:
                return ShardRows(file.read_row_group(row, use_threads=False).to_batches()[0])[0]
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"the shard is damaged: {error}") from None


@lru_cache(_MAX_FOOTERS)
def _cached_footer(path: AnyPath, _signature: Any) -> pq.FileMetaData:
    return footer_of(path)


class ExportedStream(FileStream):
    """An export's samples as a stream."""

    image_fields = ()

    def __init__(self, paths: Sequence[AnyPath]) -> None:
        super().__init__(paths)
        images, self.batch_layout = dict[str, bool](), BatchLayout()
        for footer in map(footer_of, paths[:1] if self.is_remote else paths):
            images.update(image_columns(footer))
            self.batch_layout = BatchLayout.merged([self.batch_layout, layout_of(footer)])
        self.image_columns, self.maybe_masks = sorted(images), list(filter(images.get, images))

    def scan_file(self, shard: int, path: AnyPath, seek: Seek) -> Iterator[Streamed]:
        for first, batch in batches_from(path, seek.number):
            rows = ShardRows(batch)
            for row in range(len(batch)):
                yield Streamed(shard * NUMBERS_PER_FILE + first + row, f"{path}, row {first + row + 1}", rows[row])
