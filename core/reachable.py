"""Finding the objects and functions that a user's object can reach: what it holds, and what its code names."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmproc.core.plugins import is_library_file

DATA = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, np.generic, Image.Image)
"""Types that hold nothing but values."""
_MAX_ITEMS = 256
_MAX_OBJECTS = 50_000

Parts = Iterable[tuple[Any, Any]]


def reachable(root: Any, wanted: tuple[type, ...]) -> list[tuple[str, Any]]:
    """The instances of `wanted` that `root` can reach, nearest first, each with the path to it.

    It follows attributes, containers, closures, and the globals that a user's functions name. Of a long container, such
    as a dataset's records, it looks at the first items only, unless one of them is wanted.
    """
    search = _Search(root, wanted)
    seen, waiting, found = {id(root)}, deque([("", root)]), []
    while waiting and len(seen) < _MAX_OBJECTS:
        path, value = waiting.popleft()
        for name, part in search.parts_of(value):
            if not issubclass(type(part), DATA) and id(part) not in seen:
                seen.add(id(part))
                waiting.append((f"{path}.{name}", part))
                found += [waiting[-1]] * issubclass(type(part), wanted)
    return found


class _Search:
    """Reads objects without running their code, since a property or `__getattr__` may do anything."""

    def __init__(self, root: Any, wanted: tuple[type, ...]) -> None:
        self._wanted = wanted
        self._package = (root if isinstance(root, type) else type(root)).__module__.partition(".")[0]

    def _is_users(self, module: Any) -> bool:
        """An installed package counts as the user's if the root's class comes from it."""
        package, file = str(module).partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
        if package == "mmproc" or package in sys.stdlib_module_names:
            return False
        return package == self._package or not is_library_file(file or "")

    def parts_of(self, value: Any) -> Parts:
        kind = type(value)
        if issubclass(kind, type):
            members = list(vars(value).items())
            if not self._is_users(value.__module__):
                members = [(name, member) for name, member in members if issubclass(type(member), self._wanted)]
            return [*members, *enumerate(value.__bases__)]
        if kind is FunctionType:
            return self._of_function(value) if self._is_users(value.__module__) else _enclosed(value)
        if kind in _LINKS:
            return [(name, getattr(value, name)) for name in _LINKS[kind]]
        if kind is GeneratorType:
            return list(value.gi_frame.f_locals.items()) if value.gi_frame else ()
        if kind is _CACHED_FUNCTION:  # Only the collector can list the results that it keeps.
            kept = [
                each for part in gc.get_referents(value) for each in (part.values() if type(part) is dict else [part])
            ]
            return [("cached", each) for each in kept[:_MAX_ITEMS]]
        if issubclass(kind, ModuleType):
            return ()
        return [*self._items(value), *attributes(value).items(), ("class", kind)]

    def _items(self, value: Any) -> Parts:
        base: Any = next((each for each in (dict, list, tuple, deque) if issubclass(type(value), each)), None)
        if base is None:
            return ()
        items = iter(dict.items(value)) if base is dict else enumerate(base.__iter__(value))
        first = list(islice(items, _MAX_ITEMS))
        first += items if any(issubclass(type(item), self._wanted) for _, item in first) else ()
        return [(key if isinstance(key, str | int) else place, item) for place, (key, item) in enumerate(first)]

    def _of_function(self, function: Any) -> Parts:
        names = [name for code in codes_in(function.__code__) for name in code.co_names]
        parts = [*_enclosed(function), *((n, function.__globals__[n]) for n in names if n in function.__globals__)]
        # A function may import a module itself.
        modules = [*(part for _, part in parts), *map(sys.modules.get, names)]
        for module in (each for each in modules if type(each) is ModuleType and self._is_users(each.__name__)):
            parts += [(name, vars(module)[name]) for name in names if name in vars(module)]
        return parts


_CACHED_FUNCTION = type(cache(abs))
_LINKS = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _enclosed(function: Any) -> Parts:
    parts = [("defaults", function.__defaults__), ("keywords", function.__kwdefaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            parts.append((name, cell.cell_contents))
    return parts


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, those in slots included."""
    found = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for cls in (cls for cls in type(value).__mro__ if vars(cls).get("__slots__")):
        for name, slot in vars(cls).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found
