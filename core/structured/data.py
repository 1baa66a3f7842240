"""`TensorData`, the base of dataclasses that serve as one example and as a batch."""

import inspect
from typing import Any, Self

from .base import Structured
from .conversion import to_tensordict
from .splitting import known_size_of, uncollate
from .tree import holds_batches, is_record, record_parts


class TensorData(Structured):
    """The base of dataclasses that hold one example or a batch. `collate` returns the same class, with batched fields.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass
        ... class Caption(TensorData):
        ...     label: int
        ...     words: Padded
        >>> batch = collate([Caption(0, Padded([4, 5])), Caption(1, Padded([6]))])
        >>> batch.batch_size, batch.label.tolist(), batch.words.values.tolist()
        (2, [0, 1], [[4, 5], [6, 0]])
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # @dataclass would take the member for the field's default, and the field would hide it.
        if taken := [name for name in inspect.get_annotations(cls) if name in dir(TensorData)]:
            raise TypeError(f"{cls.__name__} cannot have a field {taken[0]!r}: TensorData has a member of that name")
        # @dataclass generates these unless the class defines them itself, and its `==` fails on tensors.
        for name in {"__repr__", "__eq__"} - vars(cls).keys():
            setattr(cls, name, getattr(cls, name))

    @property
    def is_batched(self) -> bool:
        # `dataclasses.replace` loses this object's `_batched` flag, so the flags of its fields are checked too.
        return holds_batches(self)

    @property
    def batch_size(self) -> int:
        """The number of examples."""
        return known_size_of(self)

    def uncollate(self) -> list[Self]:
        """Split the batch into its examples. Their tensors may be views of the batch's."""
        return uncollate(self)

    def to_tensordict(self) -> Any:
        """Return the batch as a TensorDict. This needs the `tensordict` extra."""
        return to_tensordict(self)

    def _parts(self) -> dict[str, Any]:
        if not is_record(self):
            raise TypeError(f"{type(self).__name__} is a TensorData, and needs the decorator @dataclass")
        return record_parts(self)
