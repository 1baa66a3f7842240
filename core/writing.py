"""Writing files without overwriting anything by mistake, and without leaving half of one behind."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import ConfigError


def require_new_file(path: Path, overwrite: bool) -> None:
    """Refuse a command's `--out` before the work begins, if the file could not or must not be written."""
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise ConfigError(f"{path} exists already. Name another file, or pass --overwrite.")
    _require_writable(path.absolute().parent)


def require_new_folder(path: Path) -> None:
    if os.path.lexists(path) and not path.is_dir():
        raise ConfigError(f"{path} is a file. Name a new folder.")
    if path.is_dir() and any(path.iterdir()):
        raise ConfigError(f"{path} is not empty. Name a new folder.")
    _require_writable(path.absolute())


def _require_writable(folder: Path) -> None:
    existing = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not existing.is_dir():
        raise ConfigError(f"{existing} is a file, so nothing can be written below it")
    if not os.access(existing, os.W_OK):
        raise ConfigError(f"you may not write to {existing}")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that appears under `path` once it is complete, or never."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())  # Or a power cut could leave the name without the content.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
