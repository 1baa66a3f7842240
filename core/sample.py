"""`Sample`, one example, and `SampleList`, a batch. Both are dicts whose keys are attributes too."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch

from .collation import Collation
from .errors import DataError, suggest


class _Fields(dict[str, Any]):
    def __init__(self, fields: Any = (), /, **more: Any) -> None:
        self.update(fields, **more)

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        """These very values, with nothing converted or checked."""
        made = cls.__new__(cls)
        dict.update(made, fields)
        return made

    def __setitem__(self, key: str, value: Any) -> None:
        # Mappings with behaviour of their own, such as a TensorDict, stay what they are.
        if isinstance(value, dict | Mapping) and not isinstance(value, type(self)) and not hasattr(value, "to"):
            value = self._nested(value)
        super().__setitem__(key, value)

    def _nested(self, fields: Mapping[str, Any]) -> Self:
        return type(self)(fields)

    def update(self, fields: Any = (), /, **more: Any) -> None:
        for key, value in dict(fields, **more).items():
            self[key] = value

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            hint = "" if key.startswith("_") else suggest(key, self)
            raise AttributeError(f"{type(self).__name__} has no field {key!r}.{hint}") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __delattr__(self, key: str) -> None:
        self.__getattr__(key)
        del self[key]

    def fields(self) -> list[str]:
        return list(self)

    def copy(self) -> Self:
        """A new container that shares the values."""
        return self._like(self)

    def _like(self, fields: Mapping[str, Any]) -> Self:
        made = self.of(fields)
        vars(made).update(vars(self))
        return made

    def to_dict(self) -> dict[str, Any]:
        return {key: value.to_dict() if isinstance(value, _Fields) else value for key, value in self.items()}


class Sample(_Fields):
    """One example. A mapping that is stored in it becomes a Sample."""


class SampleList(_Fields):
    """A batch: made from a list of samples, or from a mapping or pairs that are batched already."""

    def __init__(self, samples: Any = None, /, **more: Any) -> None:
        samples = samples if isinstance(samples, Mapping) else list(() if samples is None else samples)
        if isinstance(samples, list) and samples and isinstance(samples[0], Mapping):
            samples = Collation(SampleList.of).samples(samples)
        super().__init__(samples, **more)

    def label(self, dataset_name: str, dataset_type: str) -> None:
        """Make `dataset_name` and `dataset_type` readable. They are no fields, so `model(**batch)` gets neither."""
        vars(self).update(dataset_name=dataset_name, dataset_type=dataset_type)

    def __missing__(self, key: str) -> Any:
        if key == "valid" and vars(self):  # A loader adds the field only where some samples may not be real.
            tensor = next((value for value in self._leaves() if isinstance(value, torch.Tensor)), None)
            return torch.ones(self.get_batch_size(), dtype=torch.bool, device=None if tensor is None else tensor.device)
        return vars(self)[key]

    def get_field(self, key: str) -> Any:
        return self[key]

    def get_fields(self, keys: Iterable[str]) -> Self:
        return self._like({key: self.__getattr__(key) for key in keys})

    def add_field(self, key: str, value: Any) -> None:
        """Add a field. A tensor must have one row per sample, unless it has no dimensions."""
        size = self._batch_size()
        if isinstance(value, torch.Tensor) and value.ndim and size not in (None, len(value)):
            raise DataError(f"field {key!r} has {len(value)} rows, but the batch has {size} samples")
        self[key] = value

    def get_item_list(self, key: str) -> "SampleList":
        """The field `key` as a batch of one."""
        value = self[key]
        return SampleList([value if isinstance(value, Mapping) else {key: value}])

    def get_batch_size(self) -> int:
        size = self._batch_size()
        if size is None:
            raise DataError(f"no field tells the size of this batch: {self.fields()}")
        return size

    def get_device(self) -> torch.device:
        for value in self._leaves():
            if isinstance(value, torch.Tensor):
                return value.device
        raise DataError(f"this batch has no tensor, and so no device: {self.fields()}")

    def to(self, device: torch.device | str | int, non_blocking: bool = True) -> Self:
        """A new batch on `device`. Tensors inside lists stay where they are."""
        device = torch.device(device)
        # A copy to the CPU that does not block could be read before it has arrived.
        non_blocking = non_blocking and device.type != "cpu"
        return self._like(self._applied("to", lambda value: _moved(value, device, non_blocking)))

    def pin_memory(self) -> Self:
        dict.update(self, self._applied("pin_memory", lambda value: value.pin_memory()))
        return self

    def detach(self) -> Self:
        dict.update(self, self._applied("detach", lambda value: value.detach()))
        return self

    def _applied(self, method: str, call: Callable[[Any], Any]) -> dict[str, Any]:
        return {key: call(value) if hasattr(value, method) else value for key, value in dict.items(self)}

    def _leaves(self) -> Iterator[Any]:
        """Top-level values first."""
        yield from (value for value in self.values() if not isinstance(value, SampleList))
        for value in self.values():
            if isinstance(value, SampleList):
                yield from value._leaves()

    def _batch_size(self) -> int | None:
        leaves = list(self._leaves())
        sizes = [len(value) for value in leaves if isinstance(value, torch.Tensor) and value.ndim]
        return next(iter(sizes or [len(value) for value in leaves if isinstance(value, list)]), None)


def _moved(value: Any, device: torch.device, non_blocking: bool) -> Any:
    takes_flag = isinstance(value, torch.Tensor | SampleList)
    return value.to(device, non_blocking=non_blocking) if takes_flag else value.to(device)


def collate(samples: Iterable[Any]) -> Any:
    """One batch from dicts, Samples, dataclasses or tuples. Serves as a DataLoader's `collate_fn`.

    None, which a dataset gives for a dropped sample, is left out.
    """
    kept = [sample for sample in samples if sample is not None]
    if len(kept) == 1 and isinstance(kept[0], SampleList):
        return kept[0]
    return Collation(SampleList.of).samples(kept) if kept else SampleList()
