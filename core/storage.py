"""The one interface through which data files are read. Today it knows the local file system alone."""

import glob
import hashlib
import mmap
import os
import weakref
from typing import Any, BinaryIO, NamedTuple

from xxhash import xxh3_128

PathLike = str | os.PathLike[str]
_MAX_BYTES_TO_COPY = 1 << 22


class Signature(NamedTuple):
    """Changes whenever the file does, even if a tool puts the old modification time back."""

    size: int
    modified: int
    changed: int


class MappedFile:
    """A file's bytes, which are paged in as they are read."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        weakref.finalize(self, stream.close)
        self.stamp = self._current_stamp()
        self.data: bytes | mmap.mmap
        if self.stamp[0] > _MAX_BYTES_TO_COPY:
            self.data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        else:
            with stream:  # A mapping holds a descriptor, and a split may have thousands of small files.
                self.data = stream.read()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._stream.fileno())
        return status.st_size, status.st_mtime_ns

    def has_changed(self) -> bool:
        """Ask before each read, since reading a mapped file that has shrunk kills the process."""
        return not self._stream.closed and self._current_stamp() != self.stamp


class Storage:
    """Opens, describes and lists files. The methods raise OSError as the built-in functions do."""

    def open(self, path: PathLike, buffering: int = -1) -> BinaryIO:
        return open(path, "rb", buffering)

    def signature(self, path: PathLike) -> Signature:
        status = os.stat(path)
        return Signature(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_file(self, path: PathLike) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: PathLike) -> bool:
        return os.path.isdir(path)

    def listing(self, folder: PathLike) -> dict[str, bool]:
        """The names in the folder, in order, and whether each is a folder itself."""
        with os.scandir(folder) as entries:
            return dict(sorted((entry.name, entry.is_dir()) for entry in entries))

    def glob(self, folder: PathLike, pattern: str) -> list[str]:
        """The matching paths, in order. They are relative to `folder`, unless the pattern is absolute."""
        return sorted(glob.glob(pattern, root_dir=folder, recursive=True))

    def for_arrow(self, path: PathLike) -> Any:
        """A path or an open file for pyarrow, which reads a local path faster by itself."""
        return path

    def exists(self, path: PathLike) -> bool:
        return self.is_file(path) or self.is_folder(path)

    def read(self, path: PathLike) -> bytes:
        with self.open(path, buffering=0) as stream:
            return stream.read()

    def map(self, path: PathLike) -> MappedFile:
        return MappedFile(self.open(path, buffering=0))

    def checksum(self, path: PathLike, algorithm: Any = xxh3_128) -> str:
        with self.open(path) as stream:
            return hashlib.file_digest(stream, algorithm).hexdigest()  # type: ignore[call-overload]


storage = Storage()
