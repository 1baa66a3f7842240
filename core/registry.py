"""Names for processor and dataset classes."""

import inspect
import logging
import sys
from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

from .errors import ConfigError, suggest
from .plugins import load_entry_points

logger = logging.getLogger("mmproc")
Class = TypeVar("Class", bound=type)


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("mmproc.")


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _definition(cls: type) -> tuple[str, str]:
    """Equal for a class whose code ran twice: a notebook cell, a reload, a script that is also imported."""
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or cls.__module__, cls.__qualname__


class _Table:
    """The classes of one kind. Users' are kept apart, so that they win whichever is imported first."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.built_in: dict[str, type] = {}
        self.users: dict[str, type] = {}

    def decorator(self, name: str, replace: bool) -> Callable[[Class], Class]:
        if not isinstance(name, str):
            raise TypeError(f'Give the {self.kind} a name: @registry.register_{self.kind}("my_name")')

        def register(cls: Class) -> Class:
            if not inspect.isclass(cls):
                raise TypeError(f"Only a class can be registered as {self.kind} {name!r}, not {cls!r}")
            table = self.built_in if is_built_in(cls) else self.users
            earlier = table.get(name)
            if earlier and not replace and _definition(earlier) != _definition(cls):
                raise ConfigError(
                    f"The {self.kind} name {name!r} is taken by {_full_name(earlier)}, so {_full_name(cls)} "
                    "cannot have it. Choose another name, or pass replace=True."
                )
            table[name] = cls
            if not earlier and name in self.built_in and name in self.users:
                logger.warning("%s replaces the built-in %s %r", _full_name(self.users[name]), self.kind, name)
            return cls

        return register

    def classes(self) -> dict[str, type]:
        return self.built_in | self.users

    def get(self, name: str) -> type:
        classes = self.classes()
        if name not in classes:
            raise ConfigError(
                f"unknown {self.kind} {name!r}.{suggest(name, classes)} "
                "A class of your own must be imported first, or lie in `user_dir`."
            )
        return classes[name]


class Registry:
    """Finds classes by name. Built-ins and entry-point plugins are imported at the first look-up."""

    def __init__(self) -> None:
        self._processors = _Table("processor")
        self._datasets = _Table("dataset")
        self._built_in_modules: list[str] = []

    def add_built_ins(self, module: str) -> None:
        """Import `module`, which registers classes, at the first look-up."""
        self._built_in_modules.append(module)

    def register_processor(self, name: str, *, replace: bool = False) -> Callable[[Class], Class]:
        """A class decorator that lets configs name a processor.

        Args:
            name: What a config writes as `type`. It may be the name of a built-in, which it then replaces.
            replace: Take the name even if another class of yours has it.
        """
        return self._processors.decorator(name, replace)

    def register_dataset(self, name: str, *, replace: bool = False) -> Callable[[Class], Class]:
        """A class decorator that lets configs name a dataset. `name` and `replace` are as for a processor."""
        return self._datasets.decorator(name, replace)

    def get_processor_class(self, name: str) -> type:
        """The processor registered as `name`. An unknown name is a ConfigError that suggests the nearest."""
        self._load()
        return self._processors.get(name)

    def get_dataset_class(self, name: str) -> type:
        """The dataset registered as `name`. An unknown name is a ConfigError that suggests the nearest."""
        self._load()
        return self._datasets.get(name)

    def processors(self) -> dict[str, type]:
        """Every processor class, by its name."""
        self._load()
        return self._processors.classes()

    def datasets(self) -> dict[str, type]:
        """Every dataset class, by its name."""
        self._load()
        return self._datasets.classes()

    def _load(self) -> None:
        for module in self._built_in_modules:
            import_module(module)
        load_entry_points()


registry = Registry()
