"""WebDataset tar shards: the files that share a name up to its first dot are one record, a column per extension."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from ...core.errors import DataError
from .image_folder import image_extensions
from .lines import NUMBERS_PER_FILE, decode_line
from .records import FileStream, Record, Streamed


class TarShards(FileStream):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        self._image_columns = {suffix.removeprefix(".") for suffix in image_extensions()}

    def scan(self, shard: int) -> Iterator[Streamed]:
        path = self._paths[shard]
        for number, (key, files) in enumerate(groupby(_files(path), key=lambda file: file[0])):
            raw = {"__key__": key} | {extension: data for _, extension, data in files}
            yield Streamed(shard * NUMBERS_PER_FILE + number, f"{path}, sample {key}", raw)

    def parse(self, item: Streamed) -> Record:
        """The first picture is the column `image`, whatever its format, and `txt` is `text`."""
        record: dict[str, Any] = {}
        for extension, data in item.raw.items():
            if extension in self._image_columns and "image" not in record:
                record["image"] = data
            else:
                record["text" if extension == "txt" else extension] = _parsed(extension, data)
        return record


def _files(path: Path) -> Iterator[tuple[str, str, bytes]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                folder, slash, name = member.name.removeprefix("./").rpartition("/")
                stem, _, extension = name.partition(".")
                if member.isfile() and stem and extension and (stream := archive.extractfile(member)):
                    yield folder + slash + stem, extension.lower(), stream.read()
            # tarfile takes a header that is cut short or damaged for the end of the archive.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end marker")
    except (tarfile.TarError, EOFError, OSError) as error:
        raise DataError(f"{path} is cut short, damaged or no tar file: {error}") from None


def _parsed(extension: str, data: Any) -> Any:
    kind = extension.rpartition(".")[2]
    try:
        if kind in ("txt", "text"):
            return decode_line(data).removeprefix("\ufeff").strip()
        return int(data) if kind == "cls" else json.loads(data) if kind == "json" else data
    except ValueError as error:
        raise DataError(f"its .{extension} file cannot be read: {error}") from None
