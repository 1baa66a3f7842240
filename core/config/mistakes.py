"""Going on after a mistake in a config, so that all its mistakes are reported at once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from mmproc.core.errors import ConfigError, DataError, MMProcError, config_path

Key = TypeVar("Key")
Value = TypeVar("Value")


class Mistakes:
    """Collects the errors of independent checks. As a context manager, it raises them together at its end."""

    def __init__(self) -> None:
        self.found: list[MMProcError] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # Another exception may well follow from a mistake, so the mistakes are mended first.
        if self.found and isinstance(error, Exception | None):
            if isinstance(error, ConfigError | DataError):
                self.add(error)
            self.report()

    @contextmanager
    def at(self, *keys: object) -> Iterator[None]:
        """Run a check of the config below `keys`. If it fails, the code after the block goes on."""
        try:
            with config_path(*keys):
                yield
        except (ConfigError, DataError) as error:
            self.add(error)

    def each(self, items: Iterable[tuple[Key, Any]], check: Callable[[Any], Value]) -> dict[Key, Value]:
        """The result of `check` for each value under its key, without those that fail."""
        results = {}
        for key, value in items:
            with self.at(key):
                results[key] = check(value)
        return results

    def add(self, error: MMProcError) -> None:
        """Note the mistakes of `error`. Two checks may come upon the same one."""
        known = {str(each) for each in self.found}
        self.found += [each for each in mistakes_of(error) if str(each) not in known]

    def report(self) -> None:
        """Raise the mistakes, if there are any."""
        if self.found:
            error = ConfigError.of_all(self.found)
            raise error from error.__cause__


def mistakes_of(error: MMProcError) -> list[MMProcError]:
    return error.mistakes if isinstance(error, ConfigError) else [error]


def check_each(items: Iterable[tuple[Key, Any]], check: Callable[[Any], Value]) -> dict[Key, Value]:
    """The result of `check` for each value under its key. Its mistakes are raised together."""
    with Mistakes() as mistakes:
        return mistakes.each(items, check)
