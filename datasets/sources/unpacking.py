"""Decompressing and decoding a stored file, into text or into mapped memory."""

import codecs
import gzip
import io
import mmap
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from mmproc.core.errors import DataError
from mmproc.core.storage import storage
from .limits import MAX_RECORD_BYTES, check_expansion, check_size

NAME_THE_ENCODING = "Set `encoding` to the file's own, such as cp1252 or utf-16."
START_BYTES = 12
_BLOCK = 1 << 22


def is_gzip(path: Path) -> bool:
    """Whether the file's name ends in `.gz`."""
    return path.suffix.lower() == ".gz"


def is_utf8(encoding: str) -> bool:
    """Whether `encoding` is one of the names of UTF-8."""
    return codecs.lookup(encoding).name.startswith("utf-8")


def check_start(path: Path, start: bytes) -> None:
    """Raise if the file's first bytes look like UTF-16. Most of its lines would pass as UTF-8 with zero bytes."""
    if b"\0" in start[:4] or start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"{path} is not UTF-8 text: it starts with {start!r}. {NAME_THE_ENCODING}")


def decode_utf8(data: bytes | bytearray) -> str:
    """Decode `data` and drop its byte-order mark. The error advises setting `encoding`."""
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise DataError(f"the text is not UTF-8 ({error.reason}). {NAME_THE_ENCODING}") from None


class _LimitedGzip(gzip.GzipFile):
    def __init__(self, path: Path, packed: BinaryIO) -> None:
        super().__init__(fileobj=packed)
        self._path, self._packed = path, packed

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        check_expansion(self._path, self.tell(), self._packed.tell())
        return data


@contextmanager
def _open_text(path: Path, encoding: str, newline: str) -> Iterator[io.TextIOWrapper]:
    """Open a file as text. Invalid UTF-8 is let through here, so that a later error can name its line."""
    try:
        with storage.open(path) as stored:
            binary: Any = _LimitedGzip(path, stored) if is_gzip(path) else stored
            if is_utf8(encoding):
                check_start(path, binary.peek(START_BYTES)[:START_BYTES])
                yield io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline)
            else:
                yield io.TextIOWrapper(binary, encoding, newline=newline)
    except UnicodeError as error:
        raise DataError(f"{path} is not {encoding} ({getattr(error, 'reason', error)}). {NAME_THE_ENCODING}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is cut short, damaged or no gzip file: {error}") from None


def utf8_blocks(path: Path, encoding: str) -> Iterator[bytes]:
    """Yield the file's text in large blocks of UTF-8."""
    with _open_text(path, encoding, newline="\n") as text:
        while block := text.read(_BLOCK):
            yield block.encode(errors="surrogateescape")


def utf8_lines(path: Path, encoding: str) -> Iterator[bytes]:
    """Yield the file's lines as UTF-8, with their line ends, which may be LF, CRLF or CR."""
    with _open_text(path, encoding, newline="") as text:
        number = 0
        while line := text.readline(MAX_RECORD_BYTES + 1).encode(errors="surrogateescape"):
            number += 1
            if len(line) > MAX_RECORD_BYTES:
                check_size(len(line), what=f"{path}, line {number}: the record")
            yield line


def mapped_copy(path: Path, write: Callable[[IO[bytes]], Any]) -> bytes | mmap.mmap:
    """Let `write` fill a temporary file, and map that into memory. `path` is only for error messages.

    The file has no name, so it is never left behind.
    """
    with tempfile.TemporaryFile() as copy:
        try:
            write(copy)
            copy.flush()
        except OSError as error:
            error.add_note(f"Raised while unpacking {path} in {tempfile.gettempdir()}, which TMPDIR sets")
            raise
        return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ) if copy.tell() else b""
