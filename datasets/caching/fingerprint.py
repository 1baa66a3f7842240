"""Everything that a stored result depends on, besides the sample itself."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_128_hexdigest

from ...core.config import to_plain
from ...core.files import PathLike, asset_places, signature
from ...core.registry import registry

_LIBRARIES = ("numpy", "pillow", "simplejpeg", "tokenizers", "torch", "torchvision", "transformers")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALARS = (str, bytes, int, float, type(None), Path)


def digest(value: Any) -> str:
    return xxh3_128_hexdigest(repr(value).encode())


@cache
def environment() -> str:
    """Our own source, so that an edited checkout counts as another version, and the libraries' versions."""
    folders = [Path(sys.modules[f"mmproc.{layer}"].__path__[0]) for layer in ("core", "processors", "datasets")]
    versions = [sys.version]
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(f"{library} {version(library)}")
    return digest(([file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py"))], versions))


def processor_fingerprint(processor: Any, params: Any, data_dir: PathLike | None) -> str:
    """Its params and plain attributes, the files that those name, and its code with that of nested processors."""
    attributes = {key: value for key, value in getattr(processor, "__dict__", {}).items() if _is_constant(value)}
    attributes.pop("data_dir", None)
    settings = [params, to_plain(getattr(processor, "config", None)), attributes]
    names = sorted(set(_strings(settings)))
    known = registry.processors()
    classes = [type(processor), *(known[name] for name in names if name in known)]
    seen: set[int] = set()
    code = [trait for cls in classes for trait in _code_traits(cls, (), seen)]
    return digest((settings, [file for name in names for file in _named_files(name, data_dir)], code))


def _is_constant(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (isinstance(value, tuple) and all(map(_is_constant, value)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _named_files(name: str, data_dir: PathLike | None) -> Iterator[Any]:
    """Of a folder, such as a model's, the files directly in it."""
    with suppress(RuntimeError, OSError, ValueError):  # Most strings are no paths at all.
        for place in asset_places(name, data_dir) if name.strip("./") else ():
            for file in sorted(place.iterdir()) if place.is_dir() else [place]:
                if file.is_file():
                    yield str(file), signature(file)


def _code_traits(value: Any, names_used: tuple[str, ...], seen: set[int]) -> Iterator[Any]:
    """Follows users' code to what it refers to. Both what is loaded and what is on disk count."""
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
    value = value.fget if isinstance(value, property) else value
    if not isinstance(value, type | FunctionType | ModuleType) or id(value) in seen:
        return
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    package = name.partition(".")[0]
    if package == "mmproc" or package in sys.stdlib_module_names:
        yield getattr(value, "__qualname__", name)
        return
    if file and os.path.isfile(file):
        yield name, xxh3_128_hexdigest(Path(file).read_bytes())
    if file and file.startswith(_LIBRARY_FOLDERS):
        yield getattr(value, "__qualname__", ""), getattr(sys.modules.get(package), "__version__", None)
        return

    seen.add(id(value))
    referred: list[Any]
    if isinstance(value, ModuleType):
        referred = [vars(value)[key] for key in names_used if key in vars(value)]
    elif isinstance(value, type):
        referred = [
            *value.__bases__,
            *(member for key, member in vars(value).items() if key != "__firstlineno__"),
        ]
    else:
        codes = list(_nested_code(value.__code__))
        names_used = tuple(key for code in codes for key in code.co_names)
        yield [
            (code.co_code, code.co_names, [_stable(c) for c in code.co_consts if not isinstance(c, CodeType)])
            for code in codes
        ]
        referred = [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
        yield [item for item in referred if _is_constant(item)]
        referred += [value.__globals__[key] for key in names_used if key in value.__globals__]
    for item in referred:
        if not file and (_is_constant(item) or isinstance(item, list | dict | set | frozenset)):
            # A notebook has no file to stand for its constants.
            yield _stable(item)
        yield from _code_traits(item, names_used, seen)


def _stable(value: Any) -> Any:
    """The order of a set differs from run to run."""
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
