"""From records to the columns of a chunk: choosing, renaming and typing them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..core.chunk import ABSENT, Column, columns_of
from ..core.errors import ConfigError, DataError, MissingFileError, config_path, suggest
from ..core.files import under
from ..processors.image.decoding import ImageFile, PixelCache, upright_rgb
from .entry import Entry, FieldSpec
from .sources.objects import part_name
from .sources.opening import find_folder
from .sources.records import Record, Source

_TENSOR_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_ALIASES = {"int": "int64", "long": "int64", "float": "float32", "double": "float64", "string": "str"}
_TRUTH = {"true": 1, "false": 0}


class Fields:
    def __init__(self, entry: Entry, source: Source) -> None:
        head = source.head()
        self.pixel_cache: PixelCache | None = None
        self._decoding = entry.decode
        self._columns: dict[str, str] | None = None
        self._dtypes = {"image": "image"}
        available = list(dict.fromkeys(column for _, record in head for column in record))
        declared = entry.fields or source.default_fields
        if declared:
            self._columns = {}
            for key, spec in declared.items():
                if spec is not None:
                    with config_path("fields", key):
                        self._columns[key] = self._declare(key, spec, available, head)
        self.names: list[str] | None = list(self._columns or available) or None
        """The keys of a sample before any processor has run. None if the source cannot tell."""
        self._dtypes = {key: dtype for key, dtype in self._dtypes.items() if key in (self.names or ["image"])}
        self.image_keys = [key for key, dtype in self._dtypes.items() if dtype == "image"]
        self._image_root = os.path.join(self._find_image_root(entry, head), "")

    def _declare(self, key: str, spec: Any, available: list[str], head: list[tuple[str, Record]]) -> str:
        spec = spec if isinstance(spec, FieldSpec) else FieldSpec(column=spec)
        column = key if spec.column is None else spec.column
        if isinstance(column, int):
            column = str(column) if str(column) in available else part_name(column)
        if head and column not in available:
            raise ConfigError(f"the records have no column {column!r} (see {head[0][0]}).{suggest(column, available)}")
        if spec.dtype is not None:
            dtype = _ALIASES.get(spec.dtype, spec.dtype).removeprefix("torch.")
            if dtype not in (known := ("image", "str", *_TENSOR_TYPES)):
                raise ConfigError(f"unknown type {spec.dtype!r}.{suggest(spec.dtype, known)}", "dtype")
            self._dtypes[key] = dtype
        return column

    def _find_image_root(self, entry: Entry, head: list[tuple[str, Record]]) -> Path:
        root = find_folder(entry.images, entry.data_dir, "images") if entry.images else under(entry.data_dir, "")
        columns = [self._columns[key] if self._columns else key for key in self.image_keys]
        names = [(where, name) for where, record in head for c in columns if isinstance(name := record.get(c), str)]
        # Records may name the images' folder themselves, as Hateful Memes does with `img/01235.png`.
        for candidate in (root, under(entry.data_dir, ""), root.parent):
            if not names or any(os.path.exists(os.path.join(candidate, _portable(name))) for _, name in names):
                return candidate
        where, name = names[0]
        raise MissingFileError(
            f"none of the first images was found, such as {root / _portable(name)} ({where})", "images"
        )

    def columns(self, records: Sequence[Record]) -> tuple[dict[str, Column], set[str]]:
        """The records' fields, and those that some lack."""
        if self._columns is None:
            columns, patchy = columns_of(records)
        else:
            try:
                columns = {key: [record[column] for record in records] for key, column in self._columns.items()}
            except KeyError as error:
                raise DataError(f"the record has no {error}.{suggest(error.args[0], records[0])}") from None
            patchy = set()
        for key, dtype in self._dtypes.items():
            if key in columns:
                columns[key] = self._typed(key, list(columns[key]), dtype, key in patchy)
        return columns, patchy

    def image_files(self, record: Record) -> list[str]:
        names = [record.get(self._columns[key] if self._columns else key) for key in self.image_keys]
        return [str(self._image(name)) for name in names if isinstance(name, str) and name]

    def _typed(self, key: str, values: list[Any], dtype: str, patchy: bool) -> Column:
        convert: Callable[[Any], Any] = {"image": self._image, "str": _text}.get(dtype) or (lambda v: _tensor(v, dtype))
        try:
            if dtype in _TENSOR_TYPES and not patchy and set(map(type, values)) <= {int, float, str, bool}:
                return _tensor(values, dtype)
            return [value if value is ABSENT else convert(value) for value in values]
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"field {key!r} cannot be read as {dtype}: {values[0]!r:.60} ({error})") from None

    def _image(self, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # Hugging Face's form
            value = value["bytes"] or value["path"]
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str) and value:
            name = _portable(value)
            return ImageFile(name if os.path.isabs(name) else self._image_root + name, self._decoding, self.pixel_cache)
        if isinstance(value, bytes):
            return ImageFile(value, self._decoding, self.pixel_cache)
        if isinstance(value, Image.Image):
            return upright_rgb(value, self._decoding)
        if not isinstance(value, list | torch.Tensor | np.ndarray):
            raise ValueError("it names no file")
        return value


def _portable(path: str) -> str:
    return path.replace("\\", "/")


def _text(value: Any) -> str:
    if value is None or isinstance(value, list | dict):
        raise ValueError("it is no text or number")
    return str(value)


def _numbers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_numbers(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return _TRUTH[text] if text in _TRUTH else int(text) if text.lstrip("+-").isdecimal() else float(text)


def _tensor(value: Any, dtype: str) -> torch.Tensor:
    exact = np.array(_numbers(value))
    if exact.dtype.kind not in "biuf":
        raise ValueError("it is no number in range")
    with np.errstate(invalid="ignore", over="ignore"):
        array = exact.astype(dtype)
    kept = np.isfinite(array) == np.isfinite(exact) if array.dtype.kind == "f" else array == exact
    if not kept.all():
        raise ValueError("its value would change")
    return torch.from_numpy(array)
