"""The JSON file that describes a folder of ours, under a format version and a checksum."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from .errors import DataError
from .storage import storage
from .writing import atomic_write

_MAX_BYTES = 1 << 26


@dataclass(frozen=True)
class Manifest:
    kind: str
    file_name: str
    version: int

    def is_in(self, folder: Path) -> bool:
        return storage.is_file(folder / self.file_name)

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        whole = {"format": f"mmproc {self.kind}", "version": self.version} | content
        with atomic_write(folder / self.file_name) as stream:
            stream.write(json.dumps(whole | {"checksum": _checksum(whole)}, indent=1).encode() + b"\n")

    def read(self, folder: Path) -> dict[str, Any]:
        file = folder / self.file_name
        if not storage.is_file(file):
            raise DataError(f"{folder} is no {self.kind}, or not all of one: it has no {self.file_name}")
        if storage.signature(file).size > _MAX_BYTES:
            raise DataError(f"{file} is larger than the limit of {_MAX_BYTES >> 20} MiB")
        try:
            content = json.loads(storage.read(file))
        except (ValueError, RecursionError) as error:
            raise DataError(f"{file} is damaged: it is not JSON ({error})") from None
        if not (isinstance(content, dict) and content.get("format") == f"mmproc {self.kind}"):
            raise DataError(f"{file} does not describe an mmproc {self.kind}")
        self.check_version(content.get("version"), folder)
        if content.pop("checksum", None) != _checksum(content):
            raise DataError(f"{file} has changed since the {self.kind} was written")
        return content

    def check_version(self, version: Any, where: Path) -> None:
        if isinstance(version, int) and version > self.version:
            raise DataError(
                f"{where} has {self.kind} format {version}, from a later mmproc. This one reads up to format "
                f"{self.version}. Upgrade mmproc."
            )


def _checksum(content: dict[str, Any]) -> str:
    """A hash of the parsed values, so that other line ends or indents do not count as a change."""
    return xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
