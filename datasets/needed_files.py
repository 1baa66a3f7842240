"""The files that a dataset's processors depend on: for a bundle to take along, and for an export to know them by."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ..core.config import to_plain
from ..core.files import places_of, under
from ..core.iteration import keyed_strings
from ..core.needs import NeededFile, Needs
from ..core.registry import is_built_in

_NAMES_A_PATH = re.compile("file|path|dir|folder|model|vocab|checkpoint|weights")


def users_files(needs: Needs, dataset: Any) -> Iterator[NeededFile]:
    """Those that the params of users' classes name. Built-ins note their own."""
    noted, data_dir = {file.given_as or file.name for file in needs.files}, getattr(dataset, "data_dir", None)
    for needed in needs.processors:
        params = getattr(needed.processor, "params", None)
        defaults = vars(params) if is_dataclass(params) else {}
        for key, name in () if is_built_in(type(needed.processor)) else keyed_strings(defaults | dict(needed.params)):
            if not name.strip("./") or name in noted or key == "type":
                continue
            with suppress(RuntimeError, OSError, ValueError):  # Most strings are no paths at all.
                place = next(filter(Path.exists, places_of(name, data_dir)), None)
                if place and _is_meant(key, place, dataset):
                    yield NeededFile(name, place)


def _is_meant(key: str, place: Path, dataset: Any) -> bool:
    """A value such as `train` may equal the name of a file or folder by chance."""
    names_a_path = bool(_NAMES_A_PATH.search(key.lower()))
    if place.is_file():
        return names_a_path or bool(place.suffix)
    return names_a_path and not _holds_data(place, dataset)


def _holds_data(folder: Path, dataset: Any) -> bool:
    config, data_dir = getattr(dataset, "config", None) or {}, getattr(dataset, "data_dir", None)
    named = keyed_strings(to_plain([config.get("images"), config.get("annotations")]))
    own = [under(data_dir, ""), *(under(data_dir, name) for _, name in named)]
    return any(place.resolve().is_relative_to(folder.resolve()) for place in own)


def files_of(needed: NeededFile) -> list[Path]:
    """The file with its companions, or what is read in the folder."""
    if needed.path.is_dir():
        return _matching(needed.path, "**/*", needed.companions or ["*"])
    return [needed.path, *(_matching(needed.path.parent, "*", needed.companions) if needed.companions else ())]


def _matching(folder: Path, where: str, patterns: Sequence[str]) -> list[Path]:
    """By the Hub's rule, in which a star also matches a slash. Hidden files are left out."""
    names = [file.relative_to(folder) for file in folder.glob(where) if file.is_file()]
    visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    return [folder / name for name in sorted(visible) if any(fnmatch(name.as_posix(), each) for each in patterns)]
