"""From a dataset's config to its source."""

import glob
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError, DataError, MissingFileError, config_path, located, suggest
from ...core.files import find_data, under
from ..entry import Entry, ParallelFiles
from .image_folder import read_image_folder
from .json_files import read_json
from .lines import JsonLines, JsonLinesStream, TextLines
from .objects import IterableStream, SequenceRecords, is_stream
from .packed import PackedRecords
from .records import JoinedRecords, Records, Source
from .shards import TarShards

_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".json": partial(PackedRecords, read_json),
    ".txt": lambda path: TextLines({"text": path}),
}
_TAR = (".tar", ".tar.gz", ".tgz")


def wrap_source(source: Any) -> Source:
    return IterableStream(source) if is_stream(source) else SequenceRecords(source)


def open_source(entry: Entry, training_images: str | None) -> Source:
    if entry.annotations is None and entry.images is None:
        raise ConfigError("a dataset needs `annotations` or `images` to read, or a `type` that reads for itself")
    key = "images" if entry.annotations is None else "annotations"
    with config_path(key):
        try:
            source = _open_folder(entry, training_images) if key == "images" else _open_annotations(entry)
        except DataError as error:
            raise DataError(located(str(error))) from None
        if isinstance(source, Records) and not len(source):
            raise ConfigError(f"there are no records in {getattr(entry, key)}")
    return source


def _open_folder(entry: Entry, training_images: str | None) -> Source:
    folder = find_folder(str(entry.images), entry.data_dir)
    reference = under(entry.data_dir, training_images or folder)
    return PackedRecords(read_image_folder, folder, reference if reference.is_dir() else folder)


def find_folder(name: str, data_dir: str | None, *keys: object) -> Path:
    folder = find_data(name, data_dir, *keys, folders_too=True)
    if not folder.is_dir():
        raise ConfigError(f"{folder} is a file, where a folder is needed", *keys)
    return folder


def _open_annotations(entry: Entry) -> Source:
    files = entry.annotations
    if isinstance(files, ParallelFiles):
        return TextLines({side: find_data(name, entry.data_dir, side) for side, name in vars(files).items() if name})
    names = [files] if isinstance(files, str) else files or []
    paths = [path for name in names for path in _matches(name, entry.data_dir)]
    if not paths:
        raise ConfigError("lists no files")
    if all(path.name.lower().endswith(_TAR) for path in paths):
        return TarShards(paths)
    for path in paths:
        suffix = path.suffix.lower()
        if suffix not in _READERS:
            raise ConfigError(f"cannot tell the format of {path} from {suffix!r}.{suggest(suffix, [*_READERS, *_TAR])}")
        if entry.stream and _READERS[suffix] is not JsonLines:
            raise ConfigError(f"only JSONL files and tar shards can be streamed, not {path}")
    if entry.stream:
        return JsonLinesStream(paths)
    parts = [_READERS[path.suffix.lower()](path) for path in paths]
    return parts[0] if len(parts) == 1 else JoinedRecords(parts)


def _matches(name: str, data_dir: str | None) -> list[Path]:
    """A file, a glob pattern, or a numbered range such as `shard-{000..009}.tar`."""
    if under(data_dir, name).exists():
        return [find_data(name, data_dir)]
    if numbered := re.search(r"\{(\d+)\.\.(\d+)\}", name):
        first, last = numbered.groups()
        names = (name.replace(numbered[0], str(n).zfill(len(first)), 1) for n in range(int(first), int(last) + 1))
        return [path for each in names for path in _matches(each, data_dir)]
    if not any(wildcard in name for wildcard in "*?["):
        return [find_data(name, data_dir)]
    root = under(data_dir, "")
    found = sorted(glob.glob(str(Path(name).expanduser()), root_dir=root, recursive=True))
    if not found:
        raise MissingFileError(f"no file matches {name!r} in {root}")
    return [root / match for match in found]
