"""Completing a processor's record of dependencies, and telling by it whether stored results still hold."""

import ast
import importlib.util
import os
import re
import sys
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, lru_cache
from importlib import resources
from importlib.machinery import PathFinder
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePath
from typing import Any

from mmproc.core.config import to_plain
from mmproc.core.dependencies import Dependencies, FileDependency, digest, open_record
from mmproc.core.encoding import NotStorable, encode
from mmproc.core.errors import ConfigError
from mmproc.core.files import first_existing, places_of, under
from mmproc.core.iteration import leaves
from mmproc.core.plugins import is_library_file
from mmproc.core.registry import is_built_in
from mmproc.core.storage import PathLike, storage
from .base import BaseProcessor, declares_params
from .traits import trait

_ATTRIBUTE = "_mmproc_dependencies"
_LIBRARIES = ("mmproc", "numpy", "pillow", "simplejpeg", "tokenizers", "torch", "torchvision", "transformers")
_COMMENTS = re.compile(rb"(?m)^\s*#.*|  # .*")


def complete_record(
    record: Dependencies, processor: Any, name: str, params: dict[str, Any], data_dir: PathLike | None
) -> None:
    """Add what the constructor did not note, keep the record on the processor, and pass it to any outer one."""
    record.spec = name, params
    record.classes[name] = type(processor)
    record.is_complete &= all(isinstance(value, str | int | float | PurePath | None) for value in leaves(params))
    if is_users := not is_built_in(type(processor)):
        _add_users_class(record, processor, params, data_dir)
    with suppress(AttributeError):  # A class with __slots__ has no place for it.
        object.__setattr__(processor, _ATTRIBUTE, record)
    if (outer := open_record()) is not None:
        outer.include(record)
        outer.users_parts += [processor] * is_users


def dependencies_of(processor: Any) -> Dependencies:
    """Its record. Of a processor that was constructed directly, only the code and the params are known."""
    if (record := getattr(processor, "__dict__", {}).get(_ATTRIBUTE)) is None:
        record = Dependencies(is_complete=False)
        params = to_plain(processor.config) if isinstance(processor, BaseProcessor) else {}
        _add_users_class(record, processor, params, getattr(processor, "data_dir", None))
        if isinstance(processor, BaseProcessor):
            vars(processor)[_ATTRIBUTE] = record
    return record


def _add_users_class(record: Dependencies, processor: Any, params: dict[str, Any], data_dir: PathLike | None) -> None:
    record.code.append(code_digest(type(processor)))
    record.is_complete &= trait(processor, "cache_key") is not None
    if isinstance(processor, BaseProcessor) and declares_params(type(processor)) and is_dataclass(processor.params):
        params = vars(processor.params) | params
    given = dict.fromkeys(os.fspath(value) for value in leaves(params) if isinstance(value, str | PurePath))
    root = under(data_dir, "")
    # A name may exist both in the working directory and under `data_dir`. The class may open either, so both count.
    if (declared := trait(processor, "file_dependencies")) is not None:
        for name in map(str, leaves(declared)):
            first_existing(places := places_of(name, data_dir), "file_dependencies", folders_too=True)
            for found in filter(storage.exists, places):
                # A path that the class has joined to `data_dir` itself has to lie under a bundle's `data_dir` too.
                is_joined = name not in given and found.is_relative_to(root)
                own_name = str(found.relative_to(root)) if is_joined else name
                record.files.append(FileDependency(own_name, found, is_users=True))
        return
    noted = {file.given_as or file.name for file in record.files}
    for name in (name for name in given if name.strip("./") and name not in noted and name not in record.classes):
        with suppress(RuntimeError, OSError, ValueError):  # Most strings are not paths at all.
            for place in filter(storage.exists, places_of(name, data_dir)):
                if not root.resolve().is_relative_to(place.resolve()):
                    record.files.append(FileDependency(name, place, is_users=True, is_declared=False))


def results_key(processor: Any) -> str | None:
    """Changes with all that the processor's results depend on, besides its input. None if that cannot be known."""
    record = dependencies_of(processor)
    # A user's class may read its file again for each sample, so the content that it was built with says nothing.
    if not record.is_complete or any(file.is_users and file.has_changed() for file in record.files):
        return None
    parts = [processor, *record.users_parts]
    settings = [(to_plain(part.config), part.params) for part in parts if isinstance(part, BaseProcessor)]
    training = [getattr(part, "training", None) for part in parts if not is_built_in(type(part))]
    try:
        keys = encode([trait(part, "cache_key") for part in parts] + training)
    except NotStorable as error:
        raise ConfigError(f"the `cache_key` of {type(processor).__name__} holds a {error}, not plain values") from None
    files = [file.checksums() for file in record.files if file.affects_samples]
    return digest((record.spec, settings, keys, files, record.code))


def code_digest(cls: type) -> str:
    """Covers the source files of a user's class and its parents, and the user's other files that those import."""
    names, found = [base.__module__ for base in cls.__mro__], {}
    for name in names:  # The list grows as imports are found.
        file, package = _source_file(name), name.partition(".")[0]
        if package == "mmproc" or not file or file in found or not file.endswith(".py") or not storage.is_file(file):
            continue
        if is_library_file(file):
            found[file] = str(getattr(sys.modules.get(package), "__version__", "")) + storage.checksum(file)
        else:
            found[file] = storage.checksum(file)
            names += _imports(file, name if file.endswith("__init__.py") else name.rpartition(".")[0], found[file])
    return digest((cls.__qualname__, sorted(found.values())))


def _source_file(name: str) -> str | None:
    """The file of a module, also of one that a function has yet to import. Nothing is imported for this."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    spec, folders = None, sys.path
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        folders = list(spec.submodule_search_locations or ()) if spec else []
    return spec.origin if spec else None


@lru_cache(maxsize=256)
def _imports(file: str, package: str | None, _checksum: str) -> list[str]:
    """The names of the modules that a source file may import."""
    names = []
    with suppress(SyntaxError, ImportError):  # It is being edited, which its checksum shows.
        for node in ast.walk(ast.parse(storage.read(file))):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names


@cache
def environment_digest() -> str:
    """Covers the libraries' versions and our own code, since a clone changes without a new version number."""
    versions = [sys.version]
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    folders = [Path(str(resources.files(f"mmproc.{layer}"))) for layer in ("core", "processors")]
    sources = [file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py"))]
    return digest(([_COMMENTS.sub(b"", source).split() for source in sources], versions))
