"""The location of a field in a batch, for errors that name the field and the sample."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mmproc.core.errors import DataError
from .tree import joined_path

Describe = Callable[[int], str]


class Place(NamedTuple):
    """A field's dotted `path`, and the function `describe` that names the sample at a position."""

    path: str
    describe: Describe

    def below(self, key: object) -> "Place":
        """Return the place of this field's part `key`."""
        return Place(joined_path(self.path, key), self.describe)

    def error(self, text: str) -> DataError:
        """Make an error that says `text` about this field."""
        return DataError(f"cannot collate {f'field {self.path!r}' if self.path else 'the samples'}: {text}")

    def fault(self, position: int, text: str) -> DataError:
        """Make an error that says `text` about this field of the sample at `position`."""
        return self.error(f"{self.describe(position)} {text}")

    def require_same(self, values: Sequence[Any], key: Callable[[Any], str], advice: str = "") -> None:
        """Raise an error that ends in `advice`, unless `key` gives the same text for all `values`."""
        first = key(values[0])
        for position, value in enumerate(values):
            if key(value) != first:
                one, other = ("None" if each is None else key(each) for each in (values[0], value))
                raise self.fault(0, f"has {one}, but {self.describe(position)} has {other}{advice and '. '}{advice}")
