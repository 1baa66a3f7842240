"""The base of the field types."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch

from mmproc.core.errors import DataError
from .base import Structured
from .links import Links
from .place import Place


class Field(Structured):
    """A value that knows how it goes into a batch. An example keeps what it was given until it is collated."""

    _setting_names: ClassVar[tuple[str, ...]]
    """The attributes that all examples must agree on. The others hold data."""

    values: Any

    @property
    def batch_size(self) -> int:
        """The number of examples."""
        raise NotImplementedError

    def uncollate(self) -> list[Self]:
        """The examples, with their own indices again. Their tensors may be views of the batch's."""
        self._require_batch()
        return [self._of(self._settings() | parts) for parts in self._split()]

    @classmethod
    def _collate(cls, examples: list[Self], place: Place, links: Links) -> Self:
        if len(set(map(attrgetter("_batched", *cls._setting_names), examples))) > 1 or examples[0]._batched:
            refuse_batches(examples, place)
            for name in cls._setting_names:
                place.require_same(examples, _setting_text(name))
        batch = cls._of(examples[0]._settings() | {"_batched": True})
        batch._merge(examples, place, links)
        return batch

    def _merge(self, examples: list[Self], place: Place, links: Links) -> None:
        """Fills this batch, which has only its settings so far."""
        raise NotImplementedError

    def _split(self) -> list[dict[str, Any]]:
        """Each example's data."""
        raise NotImplementedError

    def _by_example(self) -> dict[str, Any]:
        """Tensors whose first axis is the examples, so that a slice of them is complete in itself."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names}

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name not in (*self._setting_names, "_batched")}

    def __bool__(self) -> bool:
        return True  # Not by `len`: a random field has no rows until it is drawn.

    def __getattr__(self, name: str) -> Any:
        hint = "" if self._batched else " It is one example: lengths, masks and draws come with `collate`."
        raise AttributeError(f"this {type(self).__name__} has no {name!r}.{hint}")


def _setting_text(name: str) -> Callable[[Field], str]:
    return lambda example: f"{name}={getattr(example, name)!r}"


def refuse_batches(examples: list[Any], place: Place) -> None:
    for position, example in enumerate(examples):
        if example._batched:
            raise place.fault(position, f"has a {type(example).__name__} that is a batch already. Uncollate it first.")


_KINDS: dict[str, tuple[Any, str]] = {
    "group": (str | None, "a name"),
    "into": (str | None, "the name of a group"),
    "start": (int, "a whole number"),
    "pad_value": (int | float, "a number"),
    "dtype": (torch.dtype | None, "a torch dtype"),
}


def check_settings(field: Field) -> None:
    for name, value in field._settings().items():
        if name in _KINDS and not isinstance(value, _KINDS[name][0]):
            raise DataError(f"{type(field).__name__}: `{name}` must be {_KINDS[name][1]}, got {value!r:.60}")
        if name == "start" and value < 0:
            raise DataError(f"{type(field).__name__}: `start` must be 0 or more, got {value}")
