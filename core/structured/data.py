"""`TensorData`, the base of dataclasses that serve as one example and as a batch."""

import inspect
from typing import Any, Self

from .base import Structured
from .conversion import to_tensordict
from .splitting import known_size_of, uncollate
from .tree import holds_batches, is_record, record_parts


class TensorData(Structured):
    """Subclass it as a `@dataclass`. `collate` gives the same class, with each field batched."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # @dataclass would take the member for the field's default, and the field would hide it.
        if taken := [name for name in inspect.get_annotations(cls) if name in dir(TensorData)]:
            raise TypeError(f"{cls.__name__} cannot have a field {taken[0]!r}: TensorData has a member of that name")
        # @dataclass writes these unless the class has its own, and its `==` fails on tensors.
        for name in {"__repr__", "__eq__"} - vars(cls).keys():
            setattr(cls, name, getattr(cls, name))

    @property
    def is_batched(self) -> bool:
        return holds_batches(self)  # `dataclasses.replace` drops the mark on this one, but not those below it.

    @property
    def batch_size(self) -> int:
        """The number of examples."""
        return known_size_of(self)

    def uncollate(self) -> list[Self]:
        return uncollate(self)

    def to_tensordict(self) -> Any:
        return to_tensordict(self)

    def _parts(self) -> dict[str, Any]:
        if not is_record(self):
            raise TypeError(f"{type(self).__name__} is a TensorData, and needs the decorator @dataclass")
        return record_parts(self)
