"""Copying the files that processors need into a bundle."""

import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any

from ...core.errors import ConfigError
from ...core.files import PathLike, places_of, under
from ...core.iteration import keyed_strings
from ...core.needs import NeededFile, Needs
from ...core.registry import is_built_in

_NAMES_A_PATH = re.compile("file|path|dir|folder|model|vocab|checkpoint|weights")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\x93NUMPY.*'\|O'", re.DOTALL)


class Packer:
    """A file keeps its relative name, so that params, defaults and aliases find it under the bundle's `data_dir`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: dict[Path, Path] = {}
        self.renamed: dict[str, str] = {}
        """The new values of params whose files could not keep their names."""

    def add(self, needed: NeededFile) -> None:
        given, name = needed.given_as or needed.name, Path(needed.name)
        if given not in self.renamed:
            if name.anchor or not name.parts or ".." in name.parts or name.parts[0].startswith("~"):
                name = Path("outside", str(len(self.renamed)), Path(os.path.abspath(needed.path)).name)
            if needed.content is not None and name.suffix != ".json":
                name = name.with_name(f"{name.name}.json")
            if name != Path(needed.name):
                self.renamed[given] = name.as_posix()
        target = self._folder / self.renamed.get(given, name)
        if needed.path.is_dir():
            for file in _matching(needed.path, "**/*", needed.companions or ["*"]):
                self._copy(file, target / file.relative_to(needed.path))
        else:
            self._copy(needed.path, target, needed.content)
            for file in _matching(needed.path.parent, "*", needed.companions) if needed.companions else ():
                self._copy(file, target.with_name(file.name))

    def _copy(self, source: Path, target: Path, content: bytes | None = None) -> None:
        if earlier := self._sources.get(target):
            if not earlier.samefile(source):
                raise ConfigError(f"{earlier} and {source} go by the same name. Give one of them by its full path.")
            return
        if content is None and _is_pickle(source):
            raise ConfigError(
                f"{source} is a pickle, which can run code when it is loaded, and a bundle holds none. "
                "Have the processor read JSON, text, .npy or safetensors."
            )
        self._sources[target] = source
        target.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            shutil.copyfile(source, target)
        else:
            target.write_bytes(content)


def _matching(folder: Path, where: str, patterns: Sequence[str]) -> list[Path]:
    """By the Hub's rule, in which a star also matches a slash. Hidden files are left out."""
    names = [file.relative_to(folder) for file in folder.glob(where) if file.is_file()]
    visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    return [folder / name for name in sorted(visible) if any(fnmatch(name.as_posix(), each) for each in patterns)]


def _is_pickle(file: Path) -> bool:
    if file.suffix == ".safetensors":  # It starts with a length, which may look like anything.
        return False
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            return any(_starts_as_pickle(archive.open(name)) for name in archive.namelist())
    return file.suffix in (".pkl", ".pickle", ".joblib") or _starts_as_pickle(file.open("rb"))


def _starts_as_pickle(stream: IO[bytes]) -> bool:
    with stream:
        return bool(_PICKLE_START.match(stream.read(128)))


def users_files(needs: Needs, data_dir: PathLike | None) -> Iterator[tuple[NeededFile, bool]]:
    """The files that the params of users' classes name, and whether their code may open the name as it is."""
    noted = {file.given_as or file.name for file in needs.files}
    for needed in needs.processors:
        params = getattr(needed.processor, "params", None)
        defaults = vars(params) if is_dataclass(params) else {}
        for key, name in () if is_built_in(type(needed.processor)) else keyed_strings(defaults | dict(needed.params)):
            is_meant = bool(_NAMES_A_PATH.search(key.lower()))
            if not name.strip("./") or name in noted or key == "type":
                continue
            with suppress(RuntimeError, OSError, ValueError):  # Most strings are no paths at all.
                for place in places_of(name, data_dir):
                    if (place.is_file() and (is_meant or place.suffix)) or (place.is_dir() and is_meant):
                        yield NeededFile(name, place), place == under(None, name)
                        break


def with_paths(value: Any, new_names: Mapping[str, str], in_params: bool = False) -> Any:
    """A config block in which params that equal one of the old names have the new one."""
    if isinstance(value, dict):
        return {key: with_paths(item, new_names, in_params or key == "params") for key, item in value.items()}
    if isinstance(value, list):
        return [with_paths(item, new_names, in_params) for item in value]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return new_names.get(value, value) if in_params and isinstance(value, str) else value
