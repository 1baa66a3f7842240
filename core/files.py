"""Finding the files that a config names, and writing files safely."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from .downloads import DOWNLOADS
from .errors import ConfigError, MissingFileError, nearest
from .needs import NeededFile, needs

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    """Where models and embeddings are kept."""
    chosen = os.environ.get("MMPROC_CACHE_DIR") or os.environ.get("MMF_CACHE_DIR")
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(chosen or Path(user_cache, "mmproc")).expanduser()


def under(data_dir: PathLike | None, name: PathLike) -> Path:
    return Path(data_dir or "").expanduser().joinpath(Path(name).expanduser()).absolute()


class SealedFolder(str):
    """A `data_dir` that holds every file. One of the same name elsewhere is never taken in its place."""


def places_of(name: PathLike, data_dir: PathLike | None, further: Iterable[PathLike] = ()) -> list[Path]:
    """As given, under `data_dir`, then in the `further` folders."""
    folders = [data_dir] if isinstance(data_dir, SealedFolder) else [None, data_dir, *further]
    return list(dict.fromkeys(under(folder, name) for folder in folders))


def asset_places(name: PathLike, data_dir: PathLike | None) -> list[Path]:
    return places_of(name, data_dir, [cache_folder()])


def first_existing(places: list[Path], *keys: object, folders_too: bool = False) -> Path:
    """The first of `places` that is a file. The error, about config key `keys`, lists them all."""
    places = list(dict.fromkeys(places))
    for place in places:
        if place.is_file() or (folders_too and place.is_dir()):
            return place
    message = f"{places[0].name!r} was not found. Tried: {', '.join(map(str, places))}."
    if places[0].name in DOWNLOADS:
        raise MissingFileError(
            f"{message} To download it, run: mmproc fetch {places[0].name.removesuffix('.txt')}", *keys
        )
    for place in places:
        if place.is_dir():
            raise MissingFileError(f"{place} is a folder, where a file is needed.", *keys)
        if place.parent.is_dir() and (match := nearest(place.name, os.listdir(place.parent), cutoff=0.75)):
            raise MissingFileError(f"{message} Did you mean {match!r}?", *keys)
    advice = " `mmproc vocab CONFIG` builds a vocabulary from the data." * (keys[-1:] == ("vocab_file",))
    raise MissingFileError(message + advice, *keys)


def find_file(name: PathLike, places: list[Path], *keys: object, folders_too: bool = False) -> Path:
    """`first_existing`, for a file that a bundle has to take along."""
    found = first_existing(places, *keys, folders_too=folders_too)
    needs().files.append(NeededFile(os.fspath(name), found))
    return found


def find_data(name: PathLike, data_dir: PathLike | None, *keys: object, folders_too: bool = False) -> Path:
    """A dataset's own file: under `data_dir`, or in the working directory if there is none."""
    return find_file(name, [under(data_dir, name)], *keys, folders_too=folders_too)


def find_asset(name: PathLike, data_dir: PathLike | None, *keys: object) -> Path:
    """A model or embedding: as given, under `data_dir`, then in the cache folder."""
    return find_file(name, asset_places(name, data_dir), *keys)


def signature(path: PathLike | int) -> tuple[int, int, int]:
    """Changes whenever the file does, even if a tool puts the old modification time back."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxh3_128).hexdigest()


def require_new_file(path: Path, overwrite: bool) -> None:
    """For a command's `--out`, before the work begins."""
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
def written_whole(path: Path) -> Iterator[BinaryIO]:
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
