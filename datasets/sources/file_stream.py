"""The base of streams that read files: noticing that one changes, and telling them from other files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from xxhash import xxh3_64, xxh3_64_hexdigest

from mmproc.core.storage import Signature, storage
from .records import MAX_HASHED_BYTES, Stream, Streamed

_RECORDS_PER_CHECK = 32


class FileStream(Stream):
    """A stream with one shard for each file."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.shard_count = len(paths)
        self._digests: dict[Path, tuple[Signature, str]] = {}

    def scan_file(self, shard: int) -> Iterator[Streamed]:
        """Like `scan`, which adds the check that the file stays the same."""
        raise NotImplementedError

    def scan(self, shard: int) -> Iterator[Streamed]:
        path, items = self.paths[shard], self.scan_file(shard)
        before = storage.signature(path)[:2]
        while True:
            try:
                read = list(islice(items, _RECORDS_PER_CHECK))
            finally:
                with suppress(FileNotFoundError):  # A deleted file can still be read to its end.
                    if storage.signature(path)[:2] != before:
                        raise RuntimeError(
                            f"{path} has changed while it was being read, so its records may be mixed up"
                        )
            if not read:
                return
            yield from read

    def fingerprint(self) -> Any:
        """The size of each file and a hash of its start only, since shards may add up to terabytes."""
        found = []
        for path in self.paths:
            with storage.open(path) as stream:
                found.append((storage.signature(path).size, xxh3_64_hexdigest(stream.read(1 << 16))))
        return found

    def content_digest(self) -> str:
        """Covers the whole files, or of large ones, blocks that are spread over each."""
        for path in self.paths:
            if self._digests.get(path, [None])[0] != (signature := storage.signature(path)):
                self._digests[path] = (
                    signature,
                    _spread_digest(path, signature.size, MAX_HASHED_BYTES // len(self.paths)),
                )
        return xxh3_64_hexdigest("".join(self._digests[path][1] for path in self.paths).encode())


def _spread_digest(path: Path, size: int, budget: int) -> str:
    block, digest = 1 << 16, xxh3_64()
    with storage.open(path, buffering=0) as stream:
        for start in (*range(0, size, max(block, size * block // max(budget, block))), max(size - block, 0)):
            stream.seek(start)
            digest.update(stream.read(block))
    return digest.hexdigest()
