"""From a dataset's config to its source."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mmproc.core.config import parse_params
from mmproc.core.errors import ConfigError, DataError, MissingFileError, config_path, located
from mmproc.core.files import first_existing, place_of, under
from mmproc.core.remote.paths import RemotePath
from mmproc.core.remote.reading import read_ahead
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.config.entry import Entry, ParallelFiles, QuestionFiles
from mmproc.datasets.sources.captions import read_captioned_folder
from mmproc.datasets.sources.formats.export.folder import MANIFEST, finished_shards
from mmproc.datasets.sources.formats.lines import TextLines
from mmproc.datasets.sources.formats.questions import read_questions
from mmproc.datasets.sources.formats.tar import TarShards
from .objects import IterableStream, SequenceRecords, hugging_face_source, is_stream
from .packed import PackedRecords
from .records import JoinedRecords, Records, Source
from .registry import TABLE_OPTIONS, Format, RecordStream, format_of, has_data_suffix, is_tar, scan_of

_MAX_FILES = 2_000_000


def portable(path: str) -> str:
    """The path with forward slashes, so that a config written on Windows works everywhere."""
    return path.replace("\\", "/")


def wrap_source(source: Any) -> Source:
    """Make a source of the Python object that was passed as `source`."""
    if (wrapped := hugging_face_source(source)) is not None:
        return wrapped
    if isinstance(source, str | os.PathLike):
        raise ConfigError("takes the records themselves. Name a file under `annotations`.", "source")
    if isinstance(source, Mapping) and 0 not in source:
        raise ConfigError(
            f"is a mapping with the keys {list(source)[:10]}. Pass one split, or a list of dicts.", "source"
        )
    if hasattr(source, "iloc") or hasattr(source, "to_batches"):
        raise ConfigError('is indexed by column. Pass its rows: `to_dict("records")` or `to_pylist()`.', "source")
    return IterableStream(source) if is_stream(source) else SequenceRecords(source)


def open_source(entry: Entry, training_images: str | None) -> Source:
    """Open the files that `entry` names. Class folders are numbered as those in `training_images` are."""
    if entry.annotations is None and entry.images is None:
        raise ConfigError("a dataset needs `annotations` or `images` to read, or a `type` that reads for itself")
    key = "images" if entry.annotations is None else "annotations"
    with config_path(key):
        try:
            source = _open_folder(entry, training_images) if key == "images" else _open_annotations(entry)
        except DataError as error:
            raise DataError(located(str(error))) from None
        except FileNotFoundError as error:
            if isinstance(error, MissingFileError):
                raise
            raise MissingFileError(f"{error.filename} was not found") from None
        if isinstance(source, Records) and not len(source):
            raise ConfigError(f"there are no records in {getattr(entry, key)}")
    return source


def _open_folder(entry: Entry, training_images: str | None) -> Source:
    if isinstance(entry.images, list):
        raise ConfigError("must be one folder, unless `annotations` name the pictures")
    folder = find_folder(str(entry.images), entry.data_dir)
    reference = place_of(entry.data_dir, portable(training_images)) if training_images else folder
    return PackedRecords(read_captioned_folder, folder, reference if storage.is_folder(reference) else folder, entry)


def find_folder(name: str, data_dir: str | None, *keys: object) -> AnyPath:
    """The path of the folder `name` under `data_dir`. `keys` is the config path for errors."""
    folder = place_of(data_dir, portable(name))
    if isinstance(folder, RemotePath) and folder.is_web:  # It may have no page of its own.
        return folder
    first_existing([folder], *keys, folders_too=True)
    if not storage.is_folder(folder):
        raise ConfigError(f"{folder} is a file, where a folder is needed", *keys)
    return folder


def _open_annotations(entry: Entry) -> Source:
    files = entry.annotations
    if isinstance(files, dict):
        return _open_joined(files, entry)
    names = [files] if isinstance(files, str) else files or []
    paths = [path for name in names for path in _matches(portable(name), entry.data_dir)]
    for path in paths[:1] + paths[-1:]:  # Others that are remote are looked for when their turn comes.
        first_existing([path])
    if not paths:
        raise ConfigError("lists no files")
    if all(is_tar(path, entry) for path in paths):
        _check_options(entry, (), paths[0])
        return TarShards(paths, entry)
    # Remote files are told by the first of each suffix, since a look into each would take a request.
    by_suffix: dict[Any, Format] = {}
    kinds = [path if isinstance(path, Path) else tuple(path.suffixes[-2:]) for path in paths]
    for kind, path in zip(kinds, paths, strict=True):
        by_suffix[kind] = by_suffix.get(kind) or format_of(path, entry)
    formats = list(map(by_suffix.__getitem__, kinds))
    _check_options(entry, {option for kind in formats for option in kind.options}, paths[0])
    if any(path.suffix.lower() == ".parquet" for path in paths):
        from mmproc.datasets.sources.formats.export import records as exported  # It imports Arrow, which takes a while.

        if exported.are_shards(paths):
            for folder in filter(MANIFEST.is_in, {path.parent for path in paths}):
                finished_shards(folder)  # This raises for an unfinished export, which a pattern could match.
            return exported.ExportedStream(paths) if entry.stream else exported.ExportedRecords(paths)
    if entry.stream:
        return RecordStream(paths, list(map(scan_of, paths, formats)), entry)
    parts = [kind.open(path, entry) for kind, path in zip(formats, read_ahead(paths), strict=True)]
    return parts[0] if len(parts) == 1 else JoinedRecords(parts)


def _open_joined(files: dict[str, Any], entry: Entry) -> Source:
    """Open files that each hold a part of every record: parallel text, or questions and their answers."""
    if entry.stream:
        raise ConfigError("files that are joined record by record cannot be streamed")
    if entry.format:
        raise ConfigError("`format` is set, but has no meaning for files that are joined record by record")
    roles = parse_params(ParallelFiles if files.keys() & {"src", "tgt"} else QuestionFiles, files)
    paths = {
        role: first_existing([place_of(entry.data_dir, portable(name))], role)
        for role, name in vars(roles).items()
        if name
    }
    if isinstance(roles, ParallelFiles):
        _check_options(entry, ["skip_rows"], paths["src"])
        return TextLines(paths, entry)
    questions = paths.pop("questions")
    _check_options(entry, (), questions)
    return PackedRecords(read_questions, questions, paths, entry.encoding)


def _check_options(entry: Entry, taken: Collection[str], path: AnyPath) -> None:
    for option in (*TABLE_OPTIONS, "records_key"):
        if (
            option not in taken
            and getattr(entry, option) != getattr(Entry, option)
            and getattr(entry, option) is not True
        ):
            raise ConfigError(f"`{option}` is set, but has no meaning for {path}")


def _matches(name: str, data_dir: str | None) -> list[AnyPath]:
    """The files that `name` means: a file, an export's folder, a glob pattern or a range like `shard-{0..9}.tar`."""
    place = place_of(data_dir, name)
    is_local = isinstance(place, Path)
    if is_local and storage.is_file(place):
        return [place]
    numbered = re.search(r"\{(\d+)\.\.(\d+)\}", name)
    is_pattern = any(wildcard in (name if is_local else str(place)) for wildcard in "*?[")
    if (is_local or not (numbered or is_pattern or has_data_suffix(place))) and MANIFEST.is_in(place):
        return finished_shards(place)
    if numbered:
        first, last = numbered.groups()
        if int(last) - int(first) >= _MAX_FILES:
            raise ConfigError(f"{name} stands for more than the limit of {_MAX_FILES:,} files")
        names = (name.replace(numbered[0], str(n).zfill(len(first)), 1) for n in range(int(first), int(last) + 1))
        return [path for each in names for path in _matches(each, data_dir)]
    if not is_pattern or (is_local and storage.exists(place)):
        return [first_existing([place]) if is_local else place]
    root, pattern = (under(data_dir, ""), str(Path(name).expanduser())) if is_local else _split_pattern(place)
    # Ignore the case of the suffix, so that `*.csv` matches B.CSV too.
    pattern = re.sub(r"(\.\w+)+$", lambda suffix: "".join(f"[{c.lower()}{c.upper()}]" for c in suffix[0]), pattern)
    found = storage.glob(root, pattern)
    if not found:
        raise MissingFileError(f"no file matches {name!r} in {root}")
    return [root / match for match in found]


def _split_pattern(place: AnyPath) -> tuple[AnyPath, str]:
    """The folder before the first wildcard, and the rest."""
    parts: list[str] = []
    while any(wildcard in str(place) for wildcard in "*?[") and place.parent != place:
        place, parts = place.parent, [place.name, *parts]
    return place, "/".join(parts)
