"""From records to the columns of a chunk: choosing, renaming and typing them."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import Formatter
from typing import Any

from mmproc.core.chunk import ABSENT, Chunk, Column, columns_of
from mmproc.core.config import Mistakes
from mmproc.core.errors import BadSample, ConfigError, DataError, MissingFileError, located, suggest
from mmproc.core.files import place_of
from mmproc.core.images.decoding import ImageFile, PixelCache
from mmproc.core.media.files import pyav
from mmproc.core.media.video import VideoFile
from mmproc.core.processor import parse_specs
from mmproc.core.remote.paths import current_access, is_url
from mmproc.core.storage import AnyPath, storage
from mmproc.datasets.config.entry import Entry, FieldSpec
from mmproc.datasets.sources.dtypes import TENSOR_TYPES, as_dtype, as_text, from_json, stated_size
from mmproc.datasets.sources.opening import find_folder, portable
from mmproc.datasets.sources.records import Record, Source
from .columns import ColumnPath, Head, find_column
from .field_files import FieldFiles, Root, listed

_ALIASES = {"int": "int64", "long": "int64", "float": "float32", "double": "float64", "string": "str"}


class Fields:
    """Makes the columns of a chunk from records, as the entry's `fields` say."""

    def __init__(
        self,
        entry: Entry,
        source: Source,
        cache: PixelCache | None = None,
        has_folder: bool = True,
        training: bool = False,
    ) -> None:
        """If `has_folder` is false, the paths in records are relative to the working directory."""
        head = source.head()
        self._columns: dict[str, ColumnPath] | None = None
        taken_as_images = [(spec.inputs or {}).get("image") for spec in parse_specs(entry.processors).values()]
        self.dtypes = dict.fromkeys([*source.image_fields, *filter(None, taken_as_images)], "image")
        self._patterns: dict[str, str] = {}
        self.media: dict[str, FieldSpec] = {}
        """The specs of the fields of video and audio."""
        self._training = training
        available = list(dict.fromkeys(column for _, record in head for column in record))
        declared: Mapping[str, Any] | None = entry.fields or source.default_fields
        if entry.fields and all(spec is None for spec in entry.fields.values()):
            declared = {**(source.default_fields or {column: column for column in available}), **entry.fields}
        mistakes = Mistakes()
        if declared:
            self._columns = {}
            for key, spec in declared.items():
                if spec is not None:
                    with mistakes.at("fields", key):
                        spec = spec if isinstance(spec, FieldSpec) else FieldSpec(column=spec)
                        self._columns[key] = find_column(key, spec, available, head, source)
                        self._read_spec(key, spec)
            if not self._columns:
                mistakes.report()
        self.names: list[str] | None = list(self._columns or available) or None
        """The keys of a sample before any processor has run. None if the source cannot tell."""
        self.dtypes = {key: dtype for key, dtype in self.dtypes.items() if key in (self.names or ["image"])}
        undeclared = [key for key in self._columns or source.image_columns if key not in self.dtypes]
        undeclared = [key for key in undeclared if self._column(key) in source.image_columns]
        self.dtypes |= dict.fromkeys(undeclared, "image")
        self._may_be_masks = [key for key in undeclared if self._column(key) in source.maybe_masks]
        self._size_columns = source.size_columns
        self._sized = [
            key for key, dtype in self.dtypes.items() if dtype == "image" and self._column(key) in source.size_columns
        ]
        counts = Counter(column for _, record in head for column in record)
        self.expected = (
            {column for column, count in counts.items() if 2 * count >= len(head)}
            if source.may_lack_columns and not declared
            else set()
        )
        """The keys that most samples have, if a sample that lacks one is a bad sample."""
        self.image_keys = [key for key, dtype in self.dtypes.items() if dtype in ("image", "images")]
        data_root = _as_root(place_of(entry.data_dir, "")) if has_folder else ""
        self._files = FieldFiles(data_root, "", entry.decode, cache, current_access.get())
        self._mask_roots: dict[str, Root] = {}
        with mistakes:
            self._files.image_root = _as_root(self._find_image_root(entry, head)) if has_folder else ""
            for key, dtype in self.dtypes.items():
                with mistakes.at():
                    if dtype == "mask":
                        self._mask_roots[key] = self._find_mask_root(key, head)
                    elif dtype == "npy":
                        self._check_arrays(key, head)

    @property
    def defaults(self) -> dict[str, Any]:
        """The values of the fields that a record may lack."""
        return {key: deepcopy(path.default) for key, path in (self._columns or {}).items() if path.default is not ...}

    def _read_spec(self, key: str, spec: FieldSpec) -> None:
        if spec.dtype is not None:
            dtype = _ALIASES.get(spec.dtype, spec.dtype).removeprefix("torch.")
            if dtype not in (
                known := ("image", "images", "mask", "video", "audio", "npy", "str", "json", *TENSOR_TYPES)
            ):
                raise ConfigError(f"unknown type {spec.dtype!r}.{suggest(spec.dtype, known)}", "dtype")
            self.dtypes[key] = dtype
            if dtype in ("video", "audio"):
                pyav()  # A missing extra is refused now.
                self.media[key] = spec
        if spec.pattern is not None:
            self._patterns[key] = _checked_pattern(spec.pattern)

    def _column(self, key: str) -> str | None:
        """The column that the field is all of."""
        path = self._path(key)
        return None if path.inside else path.name

    def _path(self, key: str) -> ColumnPath:
        return self._columns[key] if self._columns else ColumnPath(key)

    def _file_names(self, key: str, record: Record) -> list[str]:
        path = self._path(key)
        value = record.get(path.name) if path.is_plain else path.of(record)
        values = listed(value) if self.dtypes[key] == "images" else [] if value is None else [value]
        if key in self._patterns:
            values = [_filled(self._patterns[key], each) for each in values]
        return [portable(each) for each in values if isinstance(each, str) and each]

    def _first_files(self, keys: Sequence[str], head: Head) -> list[tuple[str, str]]:
        found = []
        for where, record in head:
            with suppress(ValueError):  # It is reported when the record's turn comes.
                found += [(where, name) for key in keys for name in self._file_names(key, record)]
        return [(where, name) for where, name in found if not is_url(name)]

    def _find_image_root(self, entry: Entry, head: Head) -> AnyPath:
        if isinstance(entry.images, list):
            folders = [find_folder(name, entry.data_dir, "images") for name in dict.fromkeys(entry.images or ["."])]
            self._files.image_roots = list(map(_as_root, folders))
            return folders[0]
        root = find_folder(entry.images, entry.data_dir, "images") if entry.images else place_of(entry.data_dir, "")
        names = self._first_files(self.image_keys, head)
        # Records may name the images' folder themselves, as Hateful Memes does with `img/01235.png`.
        for candidate in (root, place_of(entry.data_dir, ""), root.parent if isinstance(root, Path) else root):
            if not names or self._has_any(_as_root(candidate), names):
                return candidate
        where, name = names[0]
        try:
            storage.is_file(self._files.place(_as_root(root), name))
        except BadSample as error:  # Such as a URL that is not allowed.
            raise ConfigError(f"none of the first images can be read. In {where}, {error}", "images") from None
        raise MissingFileError(
            f"none of the first images was found, such as {root / name} ({where}). Name their folder here, or go "
            f"without them: `fields: {{{self.image_keys[0]}: null}}`.",
            "images",
        )

    def _has_any(self, root: Root, names: list[tuple[str, str]]) -> bool:
        files = self._files.together()
        places = [self._files.place(root, names[0][1]), *(files.place(root, name) for _, name in names[1:])]
        for place in places:
            with suppress(BadSample):  # It is reported when the record's turn comes.
                if storage.is_file(place):
                    return True
        return False

    def _find_mask_root(self, key: str, head: Head) -> Root:
        names = self._first_files([key], head)
        for root in (self._files.data_root, self._files.image_root):
            if not names or self._has_any(root, names):
                return root
        where, name = names[0]
        advice = "Their paths are relative to `data_dir`, and `pattern` can add a folder."
        raise MissingFileError(f"none of the first masks was found, such as {name} ({where}). {advice}", "fields", key)

    def _check_arrays(self, key: str, head: Head) -> None:
        """Look at the first files now, so that a wrong folder or a pickle is refused when the dataset is built."""
        files = [(where, self._files.array(name)) for where, name in self._first_files([key], head)]
        found = next((file for _, file in files if storage.is_file(file.path)), None)
        if found is not None:
            try:
                with suppress(BadSample):
                    found.resolve()
            except DataError as error:
                raise DataError(located(str(error), "fields", key)) from None
        elif files:
            where, file = files[0]
            raise MissingFileError(f"none of the first arrays was found, such as {file} ({where})", "fields", key)

    def columns(self, records: Sequence[Record]) -> tuple[dict[str, Column], set[str]]:
        """The records' fields, and those that some lack."""
        if self._columns is None:
            columns, partial_keys = columns_of(records)
        else:
            try:
                columns = {
                    key: [record[path.name] for record in records] if path.is_plain else list(map(path.of, records))
                    for key, path in self._columns.items()
                }
            except KeyError as error:
                raise DataError(f"the record has no {error}.{suggest(error.args[0], records[0])}") from None
            partial_keys = set()
        columns = self.typed(columns, partial_keys)
        for key in self._sized:
            for file, record in zip(columns[key], records, strict=True):
                if isinstance(file, ImageFile):
                    file.stated_size = stated_size(*map(record.get, self._size_columns[self._path(key).name]))
        return columns, partial_keys

    def from_table(self, table: Mapping[str, list[Any]]) -> dict[str, Column]:
        """As `columns`, for records that are columns already."""
        if not all(path.is_plain for path in (self._columns or {}).values()):
            return self.columns([dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)])[0]
        return self.typed({key: table[self._path(key).name] for key in self._columns or table}, set())

    def typed(self, columns: dict[str, Column], partial_keys: set[str]) -> dict[str, Column]:
        for key, pattern in self._patterns.items():
            fill = partial(_filled, pattern)
            is_list = self.dtypes.get(key) == "images"
            columns[key] = [list(map(fill, listed(value))) if is_list else fill(value) for value in columns[key]]
        return columns | {
            key: self._typed(key, list(columns[key]), dtype, key in partial_keys)
            for key, dtype in self.dtypes.items()
            if key in columns
        }

    @property
    def is_random(self) -> bool:
        """Whether a sample's frames change from epoch to epoch."""
        return self._training and any(spec.dtype == "video" for spec in self.media.values())

    def seeded(self, chunk: Chunk) -> Chunk:
        """The chunk, whose videos have been told the seeds of their frames."""
        for key in self.media.keys() & chunk.columns.keys() if self.is_random else ():
            seeds = chunk.seeding.for_samples(f"frames of {key}", chunk.indices)
            pairs = zip(chunk.columns[key], seeds, strict=True)
            chunk.columns[key] = [
                replace(each, seed=seed) if isinstance(each, VideoFile) else each for each, seed in pairs
            ]
        return chunk

    def image_files(self, record: Record) -> list[str]:
        return [str(self._files.image(name)) for key in self.image_keys for name in self._file_names(key, record)]

    def _typed(self, key: str, values: list[Any], dtype: str, partial_keys: bool) -> Column:
        converters: dict[str, Callable[[Any], Any]]
        files = self._files.together()
        converters = {
            "image": files.image,
            "images": files.images,
            "npy": files.array,
            "str": as_text,
            "json": from_json,
        }
        if dtype == "mask":
            converters["mask"] = partial(files.mask, self._mask_roots[key])
        if key in self.media:
            converters[dtype] = partial(files.media, self.media[key])
        if key in self._may_be_masks:
            converters["image"] = files.image_or_mask
        convert = converters.get(dtype) or partial(as_dtype, dtype=dtype)
        try:
            if dtype in TENSOR_TYPES and not partial_keys and set(map(type, values)) <= {int, float, str, bool}:
                return as_dtype(values, dtype)
            return [value if value is ABSENT else convert(value) for value in values]
        except (ValueError, TypeError, OverflowError, EOFError) as error:
            is_empty = dtype in TENSOR_TYPES and (values[0] is None or (isinstance(values[0], str) and not values[0]))
            advice = ". If it may be empty, give the field a `default`." * is_empty
            raise DataError(f"field {key!r} cannot be read as {dtype}: {values[0]!r:.60} ({error}){advice}") from None


def _as_root(folder: AnyPath) -> Root:
    return os.path.join(folder, "") if isinstance(folder, Path) else folder


def _checked_pattern(pattern: str) -> str:
    with suppress(ValueError):
        if [name for _, name, _, _ in Formatter().parse(pattern) if name is not None] == [""]:
            return pattern
    raise ConfigError(f"needs one {{}} for the value, as in '{{}}.jpg' or '{{:012d}}.npy'; got {pattern!r}", "pattern")


def _filled(pattern: str, value: Any) -> str:
    try:
        if type(value) is not int:
            value = as_text(value)
            if "d}" in pattern:  # A table's cells are strings.
                value = int(value)
        return pattern.format(value)
    except (ValueError, IndexError) as error:
        raise DataError(f"{value!r:.60} does not fit the pattern {pattern!r} ({error})") from None
