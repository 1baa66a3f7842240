"""Everything that a stored result depends on, besides the sample itself."""

import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from xxhash import xxh3_128_hexdigest

from ...core.config import to_plain
from ...core.files import PathLike, asset_places, signature
from ...core.iteration import strings_in
from ...core.plugins import is_library_file
from ...core.registry import registry

_LIBRARIES = ("numpy", "pillow", "simplejpeg", "tokenizers", "torch", "torchvision", "transformers")
_NO_CODE = ("__annotations__", "__firstlineno__", "__slotnames__")
"""Python adds the first and the last to a class when someone looks at it or pickles it."""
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
    files = [(str(file), signature(file)) for file in named_files(settings, data_dir)]
    return digest((settings, files, code_fingerprint(processor, settings)))


def code_fingerprint(owner: Any, settings: Any = None) -> str:
    """The code of an object's class, and of the processors that its settings or its config name."""
    known = registry.processors()
    names = sorted(strings_in([settings, to_plain(getattr(owner, "config", None))]) & known.keys())
    seen: set[int] = set()
    return digest([trait for cls in (type(owner), *map(known.get, names)) for trait in _code_traits(cls, (), seen)])


def _is_constant(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (isinstance(value, tuple) and all(map(_is_constant, value)))


def named_files(params: Any, data_dir: PathLike | None) -> Iterator[Path]:
    """The files that strings in `params` name. Of a folder, such as a model's, those directly in it."""
    for name in sorted(strings_in(params)):
        with suppress(RuntimeError, OSError, ValueError):  # Most strings are no paths at all.
            for place in asset_places(name, data_dir) if name.strip("./") else ():
                yield from filter(Path.is_file, sorted(place.iterdir()) if place.is_dir() else [place])


def _code_traits(value: Any, names_used: tuple[str, ...], seen: set[int]) -> Iterator[Any]:
    """Follows users' code to what it refers to. Both what is loaded and what is on disk count."""
    value = _code_behind(value)
    if id(value) in seen:
        return
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    package = name.partition(".")[0]
    if package == "mmproc" or package in sys.stdlib_module_names:
        yield getattr(value, "__qualname__", name)
        return
    yield _source_of(module)
    if file and is_library_file(file):
        yield getattr(value, "__qualname__", ""), getattr(sys.modules.get(package), "__version__", None)
        return

    seen.add(id(value))
    referred: list[Any]
    if isinstance(value, ModuleType):
        referred = [vars(value)[key] for key in names_used if key in vars(value)]
    elif isinstance(value, type):
        referred = [*value.__bases__, *(member for key, member in vars(value).items() if key not in _NO_CODE)]
    else:
        codes = list(_nested_code(value.__code__))
        names_used = tuple(key for code in codes for key in code.co_names)
        for code in codes:
            yield code.co_code, code.co_names, [_stable(c) for c in code.co_consts if not isinstance(c, CodeType)]
        used = {key: value.__globals__[key] for key in names_used if key in value.__globals__}
        referred = [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ()), *used.values()]
        yield [item for item in referred if _is_constant(item)], _sources_holding(used, module)
    for item in referred:
        if not file and (_is_constant(item) or isinstance(item, list | dict | set | frozenset)):
            yield _stable(item)  # A notebook has no file to stand for its constants.
        yield from _code_traits(item, names_used, seen)


def _code_behind(value: Any) -> type | FunctionType | ModuleType:
    """The function inside a wrapper, or an object's class."""
    if isinstance(value, type | FunctionType | ModuleType):
        return value
    wrappers = (staticmethod, classmethod, property, partial, cached_property, MethodType, type(cache(len)))
    for key in ("__func__", "fget", "func", "__wrapped__") if isinstance(value, wrappers) else ():
        if (inner := getattr(value, key, None)) is not None:
            return _code_behind(inner)
    return type(value)


def _source_of(module: Any) -> str | None:
    file = getattr(module, "__file__", None)
    return xxh3_128_hexdigest(Path(file).read_bytes()) if file and os.path.isfile(file) else None


def _sources_holding(used: dict[str, Any], user: Any) -> list[str]:
    """Data that came by `from module import NAME` says nothing of its module, so that is looked for."""
    data = {id(item) for item in used.values() if isinstance(item, list | dict | set | frozenset | re.Pattern)}
    modules = [vars(module) for module in list(sys.modules.values()) if data and type(module) is ModuleType]
    own = [m for m in modules if m.get("__file__") and not is_library_file(m["__file__"])]
    holders = [sys.modules.get(m["__name__"]) for m in own if not data.isdisjoint(map(id, m.values()))]
    return sorted({str(_source_of(holder)) for holder in holders if holder is not user})


def _stable(value: Any) -> Any:
    """The order of a set differs from run to run."""
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
