"""Copying the files that processors need into a bundle."""

import os
import re
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from mmproc.core.dependencies import FileDependency
from mmproc.core.errors import ConfigError

_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\x93NUMPY.*'\|O'", re.DOTALL)


class Packer:
    """Copies files into the bundle's `folder`.

    A file keeps its relative name, so that params, defaults and aliases find it under the bundle's `data_dir`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources: dict[Path, Path] = {}
        self.renamed: dict[str, str] = {}
        """The new values of params whose files could not keep their names."""

    def add(self, dependency: FileDependency) -> Path:
        """Copy the file or folder of `dependency`, and return its path in the bundle."""
        given, name = dependency.given_as or dependency.name, Path(dependency.name)
        if given not in self.renamed:
            if name.anchor or not name.parts or ".." in name.parts or name.parts[0].startswith("~"):
                name = Path("outside", str(len(self.renamed)), Path(os.path.abspath(dependency.path)).name)
            if dependency.content is not None and name.suffix != ".json":
                name = name.with_name(f"{name.name}.json")
            if name != Path(dependency.name):
                self.renamed[given] = name.as_posix()
        target = self._folder / self.renamed.get(given, name)
        for file in dependency.files():
            if file == dependency.path:
                self._copy(file, target, dependency.content)
            elif dependency.path.is_dir():
                self._copy(file, target / file.relative_to(dependency.path))
            else:
                self._copy(file, target.with_name(file.name))
        return target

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


def with_paths(value: Any, new_names: Mapping[str, str], in_params: bool = False) -> Any:
    """A copy of a config block in which each param that equals a key of `new_names` has the new name."""
    if isinstance(value, dict):
        return {key: with_paths(item, new_names, in_params or key == "params") for key, item in value.items()}
    if isinstance(value, list):
        return [with_paths(item, new_names, in_params) for item in value]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return new_names.get(value, value) if in_params and isinstance(value, str) else value
