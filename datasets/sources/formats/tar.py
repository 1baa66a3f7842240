"""WebDataset tar shards: the files that share a name up to its first dot are one record, a column per extension."""

import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from mmproc.core.errors import DataError
from mmproc.core.storage import storage
from mmproc.datasets.sources.limits import MAX_SHARD_FILE_BYTES, check_content, check_size
from mmproc.datasets.sources.parsing import parse_json
from mmproc.datasets.sources.records import NUMBERS_PER_FILE, FileStream, Record, Streamed
from mmproc.datasets.sources.unpacking import NAME_THE_ENCODING
from .image_folder import image_extensions

_PARSERS: dict[str, Callable[[str], Any]] = {"txt": str.strip, "text": str.strip, "cls": int, "json": parse_json}


class TarShards(FileStream):
    """A stream of the samples in tar files."""

    def __init__(self, paths: Sequence[Path], encoding: str) -> None:
        super().__init__(paths)
        self._encoding = encoding
        self._image_extensions = {suffix.removeprefix(".") for suffix in image_extensions()}

    def scan(self, shard: int) -> Iterator[Streamed]:
        path = self.paths[shard]
        for number, (key, files) in enumerate(groupby(_files(path), key=lambda file: file[0])):
            raw = {"__key__": key} | {extension: data for _, extension, data in files}
            yield Streamed(shard * NUMBERS_PER_FILE + number, f"{path}, sample {key}", raw)

    def parse(self, item: Streamed) -> Record:
        """Parse the files of one sample. The first picture is the column `image`, and `txt` is `text`."""
        record: dict[str, Any] = {}
        for extension, data in item.raw.items():
            if extension in self._image_extensions and "image" not in record:
                record["image"] = data
            else:
                record["text" if extension == "txt" else extension] = _parsed(extension, data, self._encoding)
        return record


def _files(path: Path) -> Iterator[tuple[str, str, bytes]]:
    try:
        with storage.open(path) as stored, tarfile.open(fileobj=stored) as archive:
            for member in archive:
                folder, slash, name = member.name.removeprefix("./").rpartition("/")
                stem, _, extension = name.partition(".")
                if member.isfile() and stem and extension and (stream := archive.extractfile(member)):
                    check_size(member.size, MAX_SHARD_FILE_BYTES, f"{path}: its file {member.name}")
                    yield folder + slash + stem, extension.lower(), stream.read()
            # tarfile takes a header that is cut short or damaged for the end of the archive.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end marker")
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise DataError(f"{path} is cut short, damaged or no tar file: {error}") from None


def _parsed(extension: str, data: Any, encoding: str) -> Any:
    parse = _PARSERS.get(extension.rpartition(".")[2])
    if parse is None:
        return data
    try:
        check_size(len(data))
        value = parse(data.decode(encoding).removeprefix("\ufeff"))
        check_content([value], len(data))
    except ValueError as error:
        advice = f". {NAME_THE_ENCODING}" if isinstance(error, UnicodeError) else ""
        raise DataError(f"its .{extension} file cannot be read: {error}{advice}") from None
    return value
