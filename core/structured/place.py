"""Where in a batch a field lies: for errors that name the path and the sample."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mmproc.core.errors import DataError
from .tree import joined_path

Describe = Callable[[int], str]


class Place(NamedTuple):
    path: str
    describe: Describe

    def below(self, key: object) -> "Place":
        return Place(joined_path(self.path, key), self.describe)

    def error(self, text: str) -> DataError:
        return DataError(f"cannot collate {f'field {self.path!r}' if self.path else 'the samples'}: {text}")

    def fault(self, position: int, text: str) -> DataError:
        return self.error(f"{self.describe(position)} {text}")

    def require_same(self, values: Sequence[Any], trait: Callable[[Any], str], advice: str = "") -> None:
        """Refuses values whose traits differ."""
        first = trait(values[0])
        for position, value in enumerate(values):
            if trait(value) != first:
                one, other = ("None" if each is None else trait(each) for each in (values[0], value))
                raise self.fault(0, f"has {one}, but {self.describe(position)} has {other}{advice and '. '}{advice}")
