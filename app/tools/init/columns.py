"""What each column of some records seems to be: a picture, a text, a label or a conversation."""

import io
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from PIL import Image

from mmproc.core.errors import ConfigError, suggest
from mmproc.core.iteration import leaves
from mmproc.core.remote.paths import is_url
from mmproc.datasets.sources.formats.image_folder import image_extensions
from mmproc.datasets.sources.opening import portable
from mmproc.datasets.sources.records import Records, Source, folded, readable
from .layout import Tree, cannot_tell, numbered_like, split_of

_RECORDS, _NAMES_TRIED = 200, 64
_USUAL_NAMES = {
    "image": r"images?|img|picture|photo|jpe?g|png",
    "text": r"(.*[._ ])?(te?xt|captions?|sentences?)(\.0)?",
    "label": r"(.*[._ ])?((label|class|category)[_ ]?id|labels?|class(es)?|cls|targets?|category|tags|genres)",
    "prompt": r"instruction|prompt|question|query|problem",
    "context": r"input|context",
    "response": r"output|response|completion|answer|solution",
}
_NO_CONTENT = re.compile(r"(.*[._ ])?(id|key|index|url|width|height|split|set|fold|licen[cs]e|date|status)|__\w+__")


@dataclass
class Pictures:
    """Where a column's pictures lie. There are no `folders` if the records hold the pictures or name them in full."""

    folders: Sequence[str] = ()
    pattern: str | None = None


class Columns:
    """Some values of each column of a split. Columns inside others have names such as `json.caption`."""

    def __init__(self, source: Source, split: str, tree: Tree) -> None:
        self.source, self._split, self.tree = source, split, tree
        if isinstance(source, Records):  # A table may be sorted by its labels.
            spread = range(0, len(source), max(len(source) // _RECORDS, 1))
            records = readable((source.where(index), partial(source.__getitem__, index)) for index in spread)
        else:
            records = source.head()
        self.count, self.values = len(records), dict[str, list[Any]]()
        for _, record in records:
            for name, value in _flattened(record):
                self.values.setdefault(name, []).extend([value] * (value is not None and not _is_empty(value)))

    def choose(self, role: str, given: str | None, fits: Callable[[str], Any]) -> str | None:
        """The column for a `role`: the `given` one, the only one with a usual name, or the only one that `fits`."""
        if given is not None:
            if not (found := [name for name in self.values if folded(name) == folded(given)]):
                raise ConfigError(f"there is no column {given!r}.{suggest(given, self.values)}")
            return f"{found[0]}.0" if role == "text" and f"{found[0]}.0" in self.values else found[0]
        found = [name for name, values in self.values.items() if values and fits(name)]
        default = (self.source.default_fields or {}).get(role)
        named = [name for name in found if name == default] or [name for name in found if has_usual_name(role, name)]
        found = [name for name in named if "." not in name] or named or found
        if len(found) > 1:
            raise cannot_tell(f"which column is the {role}", found, f"Name it with --{role}.")
        return found[0] if found else None

    def messages(self) -> str | None:
        """The column of conversations."""
        return next((name for name, values in self.values.items() if values and all(map(_is_chat, values))), None)

    def has_boxes(self) -> bool:
        return any(isinstance(value, Mapping) and "boxes" in value for value in self.values.get("target", ()))

    def is_picture(self, name: str) -> bool:
        values = self._files(name)
        return bool(values) and (name in self.source.image_columns or all(map(_is_picture, values[:8])))

    def is_text(self, name: str) -> bool:
        values = self.values[name]
        if not all(isinstance(value, str) for value in values) or self.is_picture(name) or _NO_CONTENT.fullmatch(name):
            return False
        is_sentence = fmean(len(value.split()) for value in values) >= 3 or not all(map(str.isascii, values))
        if all(re.fullmatch(r"[-\d.\se]+", value) for value in values):  # Such as YOLO's boxes.
            return False
        return has_usual_name("text", name) or (is_sentence and 2 * len(set(values)) > len(values))

    def is_label(self, name: str) -> bool:
        values = self.values[name]
        if name.endswith(".0") or self.is_picture(name):
            return False
        if all(isinstance(value, list) for value in values):
            return has_usual_name("label", name) and all(isinstance(each, str) for each in leaves(values))
        if not all(isinstance(value, str | int | float) for value in values):
            return False
        is_one_of_few = 1 < len(set(values)) <= len(values) / 2 and not _NO_CONTENT.fullmatch(folded(name))
        return has_usual_name("label", name) or is_one_of_few

    def separator(self, name: str) -> str | None:
        """What separates several labels in one text. Their combinations outnumber them, unlike the words of names."""
        texts = {value for value in self.values[name] if isinstance(value, str)}
        return next(
            (
                mark
                for mark in "|;, "
                if 0 < len({part.strip() for text in texts for part in text.split(mark)}) < len(texts)
            ),
            None,
        )

    def named(self, role: str) -> str | None:
        """The first column of texts that has a usual name for the `role`."""
        texts = [name for name, values in self.values.items() if all(isinstance(value, str) for value in values)]
        return next((name for name in texts if has_usual_name(role, name)), None)

    def label_dtype(self, name: str) -> str:
        texts = [str(value).strip().lower() for value in self.values[name]]
        kinds = {"int64": r"(\d{1,9}|-1)(\.0+)?", "bool": r"true|false", "float32": r"-?\d*\.?\d+(e-?\d+)?"}
        return next((kind for kind, form in kinds.items() if all(re.fullmatch(form, each) for each in texts)), "str")

    def split_column(self) -> str | None:
        """A column that says which split a record is for."""
        for name, values in self.values.items():
            if all(isinstance(value, str) and len(value) < 12 for value in values):
                splits = set(map(split_of, values))
                if "train" in splits and splits & {"val", "test"}:
                    return name
        return None

    def _files(self, name: str) -> list[Any]:
        return [each for value in self.values[name] for each in (value if isinstance(value, list) else [value])]

    def pictures(self, name: str) -> list[Pictures]:
        """The places that have the most of the pictures which the column names, as files or by their ids."""
        values = list(map(_file_in, self._files(name)))
        names = [
            portable(str(value)) for value in values[:: len(values) // _NAMES_TRIED + 1] if type(value) in (str, int)
        ]
        is_picture = self.is_picture(name)
        if not names or all(is_url(each) or posixpath.isabs(each) for each in names):
            return [Pictures()] * is_picture
        found = {
            (folder, pattern): hits
            for folder in (*self.tree.pictures, "..")  # Paths may start with the data folder's own name.
            for pattern in ([None] if is_picture else _patterns(self.tree.pictures.get(folder, set())))
            if (hits := {each for each in names if self.tree.has(folder, _filled(pattern, each))})
        }
        found = {place: hits for place, hits in found.items() if split_of(place[0]) == self._split} or found
        everywhere = set().union(*found.values())
        # Small numbers, such as labels, may be the names of pictures by chance.
        if not found or not (
            is_picture or (2 * len(everywhere) > len(set(names)) and 10 * len(everywhere) > len(names))
        ):
            return []
        if len(found) > 1 and sum(map(len, found.values())) == len(everywhere):  # No folder has another's pictures.
            folders = {alike for folder, _ in found for alike in numbered_like(folder, self.tree.pictures)}
            return [Pictures(sorted(folders), next(iter(found))[1])]
        most = max(map(len, found.values()))
        return [Pictures([folder], pattern) for (folder, pattern), hits in found.items() if len(hits) == most]


def has_usual_name(role: str, name: str) -> bool:
    return bool(re.fullmatch(_USUAL_NAMES[role], folded(name)))


def _flattened(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        yield (name := f"{prefix}{key}"), value
        if isinstance(value, Mapping) and not (prefix or value.keys() & {"bytes", "boxes"}):
            yield from _flattened(value, f"{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], str) and not _is_picture(value[0]):
            yield f"{name}.0", value[0]


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list) and not value


def _file_in(value: Any) -> Any:
    """Hugging Face holds a picture as its bytes and its path."""
    return value.get("bytes") or value.get("path") if isinstance(value, Mapping) else value


def _is_picture(value: Any) -> bool:
    value = _file_in(value)
    if isinstance(value, bytes):
        with suppress(Exception):
            return bool(Image.open(io.BytesIO(value)).format)
    return isinstance(value, str) and value.partition("?")[0].lower().endswith(image_extensions())


def _is_chat(value: Any) -> bool:
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return isinstance(value, list) and all(
        isinstance(turn, Mapping) and turn.keys() & {"role", "from"} for turn in value
    )


def _patterns(pictures: set[str]) -> list[str]:
    """How a folder's names might be made from ids, to judge by its first picture."""
    if not pictures:
        return []
    stem, extension = posixpath.splitext(min(pictures))
    padded = re.fullmatch(r"([^{}]*?)(\d+)", stem)
    if padded and padded[0] != padded[2].lstrip("0") and stem != "0":
        digits = f"{{:0{len(padded[2])}d}}" if len(padded[2]) > 1 and padded[2][0] == "0" else "{}"
        return list(dict.fromkeys([f"{{}}{extension}", f"{padded[1]}{digits}{extension}"]))
    return [f"{{}}{extension}"]


def _filled(pattern: str | None, value: str) -> str:
    if pattern and "d}" in pattern:
        return pattern.format(int(value)) if value.isdecimal() else ""
    return pattern.format(value) if pattern else value
