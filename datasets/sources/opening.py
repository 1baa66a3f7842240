"""From a dataset's config to its source."""

import glob
import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import ConfigError, DataError, MissingFileError, config_path, located, suggest
from ...core.files import find_data, under
from ...core.params import parse_params
from ..entry import Entry, ParallelFiles, QuestionFiles
from ..exports.folder import MANIFEST, finished_shards
from .hugging_face import hugging_face_source
from .image_folder import read_image_folder
from .json_files import read_json
from .lines import JsonLines, TextLines, scan_json_lines
from .objects import IterableStream, SequenceRecords, is_stream
from .packed import PackedRecords
from .parquet import ParquetRecords, scan_parquet
from .questions import read_questions
from .records import JoinedRecords, Records, Source
from .shards import TarShards
from .streams import RecordStream, Scan
from .tables import read_table, scan_table
from .unpacking import is_gzip


class _Format(NamedTuple):
    open: Callable[[Path, Entry], Records]
    options: tuple[str, ...] = ()
    """Those of `_TABLE_OPTIONS` that it takes."""
    scan: tuple[Scan, str] | None = None


_TABLE_OPTIONS = ("skip_rows", "delimiter", "column_names", "quotes")
_JSON_LINES = _Format(JsonLines, ("skip_rows",), (scan_json_lines, "line"))
_TABLE = _Format(partial(PackedRecords, read_table), _TABLE_OPTIONS, (scan_table, "line"))
_TEXT_FORMATS = {
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": _Format(partial(PackedRecords, read_json)),
    ".csv": _TABLE,
    ".tsv": _TABLE,
    ".txt": _Format(lambda path, entry: TextLines({"text": path}, entry), ("skip_rows",)),
}
_FORMATS = {
    **_TEXT_FORMATS,
    **{f"{suffix}.gz": kind for suffix, kind in _TEXT_FORMATS.items()},
    ".parquet": _Format(ParquetRecords, scan=(scan_parquet, "row")),
}
_TAR = (".tar", ".tar.gz", ".tgz")
_CONVERT_IMDB = (
    "is NumPy's format, in which records are pickled. Pickles can run code and are never loaded. If you trust the "
    "file, convert it to JSONL: for each record in np.load(path, allow_pickle=True), after the header that an MMF "
    "imdb starts with, write the line json.dumps(record, default=lambda array: array.tolist())"
)


def portable(path: str) -> str:
    return path.replace("\\", "/")


def wrap_source(source: Any) -> Source:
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
    reference = under(entry.data_dir, portable(training_images) if training_images else folder)
    return PackedRecords(read_image_folder, folder, reference if reference.is_dir() else folder)


def find_folder(name: str, data_dir: str | None, *keys: object) -> Path:
    folder = find_data(portable(name), data_dir, *keys, folders_too=True)
    if not folder.is_dir():
        raise ConfigError(f"{folder} is a file, where a folder is needed", *keys)
    return folder


def _open_annotations(entry: Entry) -> Source:
    files = entry.annotations
    if isinstance(files, dict):
        return _open_joined(files, entry)
    names = [files] if isinstance(files, str) else files or []
    paths = [path for name in names for path in _matches(portable(name), entry.data_dir)]
    if not paths:
        raise ConfigError("lists no files")
    if all(path.name.lower().endswith(_TAR) for path in paths):
        _check_options(entry, (), paths[0])
        return TarShards(paths, entry.encoding)
    formats = list(map(_format_of, paths))
    _check_options(entry, [option for kind in formats for option in kind.options], paths[0])
    if any(path.suffix.lower() == ".parquet" for path in paths):
        from . import exported  # It imports Arrow, which takes a while.

        if exported.are_shards(paths):
            for folder in filter(MANIFEST.is_in, {path.parent for path in paths}):
                finished_shards(folder)  # A pattern would match the half of an export that is there.
            return exported.ExportedStream(paths) if entry.stream else exported.ExportedRecords(paths)
    if entry.stream:
        return RecordStream(paths, list(map(_scan_of, paths)), entry)
    parts = [kind.open(path, entry) for kind, path in zip(formats, paths, strict=True)]
    return parts[0] if len(parts) == 1 else JoinedRecords(parts)


def _open_joined(files: dict[str, Any], entry: Entry) -> Source:
    """Files that each hold a part of every record."""
    if entry.stream:
        raise ConfigError("files that are joined record by record cannot be streamed")
    roles = parse_params(ParallelFiles if files.keys() & {"src", "tgt"} else QuestionFiles, files)
    paths = {role: find_data(portable(name), entry.data_dir, role) for role, name in vars(roles).items() if name}
    if isinstance(roles, ParallelFiles):
        _check_options(entry, ["skip_rows"], paths["src"])
        return TextLines(paths, entry)
    questions = paths.pop("questions")
    _check_options(entry, (), questions)
    return PackedRecords(read_questions, questions, paths, entry.encoding)


def _format_of(path: Path) -> _Format:
    suffix = "".join(path.suffixes[-2 if is_gzip(path) else -1 :]).lower()
    if suffix == ".npy":
        raise ConfigError(f"{path} {_CONVERT_IMDB}")
    if suffix not in _FORMATS:
        known = [*_TEXT_FORMATS, ".parquet", *_TAR]
        raise ConfigError(f"cannot tell the format of {path} from {suffix!r}.{suggest(suffix, known)}")
    return _FORMATS[suffix]


def _scan_of(path: Path) -> tuple[Scan, str]:
    if (scan := _format_of(path).scan) is None:
        raise ConfigError(f"only JSONL, CSV, TSV and Parquet files and tar shards can be streamed, not {path}")
    return scan


def _check_options(entry: Entry, taken: Collection[str], path: Path) -> None:
    for option in _TABLE_OPTIONS:
        if option not in taken and getattr(entry, option) != getattr(Entry, option):
            raise ConfigError(f"`{option}` is set, but has no meaning for {path}")


def _matches(name: str, data_dir: str | None) -> list[Path]:
    """A file, an export's folder, a glob pattern, or a numbered range such as `shard-{000..009}.tar`."""
    if MANIFEST.is_in(under(data_dir, name)):
        return finished_shards(under(data_dir, name))
    if under(data_dir, name).exists():
        return [find_data(name, data_dir)]
    if numbered := re.search(r"\{(\d+)\.\.(\d+)\}", name):
        first, last = numbered.groups()
        names = (name.replace(numbered[0], str(n).zfill(len(first)), 1) for n in range(int(first), int(last) + 1))
        return [path for each in names for path in _matches(each, data_dir)]
    if not any(wildcard in name for wildcard in "*?["):
        return [find_data(name, data_dir)]
    root = under(data_dir, "")
    # `*.csv` must not pass over B.CSV.
    pattern = re.sub(r"(\.\w+)+$", lambda suffix: "".join(f"[{c.lower()}{c.upper()}]" for c in suffix[0]), name)
    found = sorted(glob.glob(str(Path(pattern).expanduser()), root_dir=root, recursive=True))
    if not found:
        raise MissingFileError(f"no file matches {name!r} in {root}")
    return [root / match for match in found]
