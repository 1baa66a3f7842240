"""`Sample`, one example, and `SampleList`, a batch. Both are dicts whose keys are attributes too."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch.utils._pytree import MappingKey
from xxhash import xxh3_64_intdigest

from mmproc.core.structured.conversion import to_tensordict
from mmproc.core.structured.display import tree_text
from mmproc.core.structured.field import Field
from mmproc.core.structured.splitting import known_size_of, size_of, uncollate
from mmproc.core.structured.tree import called, moved, register_pytree, walk
from .collation import Collation
from .errors import DataError, suggest
from .rng import SeedContext


class _Fields(dict[str, Any]):
    def __init__(self, fields: Any = (), /, **more: Any) -> None:
        self.update(fields, **more)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_pytree(cls, lambda fields: (fields, vars(fields)), cls._labelled, MappingKey)

    @classmethod
    def _labelled(cls, fields: Mapping[str, Any], labels: Mapping[str, Any]) -> Self:
        made = cls.wrapping(fields)
        vars(made).update(labels)
        return made

    @classmethod
    def wrapping(cls, fields: Mapping[str, Any]) -> Self:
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
        return self._labelled(fields, vars(self))

    def to_dict(self) -> dict[str, Any]:
        return {key: value.to_dict() if isinstance(value, _Fields) else value for key, value in self.items()}


class Sample(_Fields):
    """One example. A mapping that is stored in it becomes a Sample."""


class SampleList(_Fields):
    """A batch: made from a list of samples, or from a mapping or pairs that are batched already."""

    def __init__(self, samples: Any = None, /, **more: Any) -> None:
        samples = samples if isinstance(samples, Mapping) else list(() if samples is None else samples)
        if isinstance(samples, list) and samples and isinstance(samples[0], Mapping):
            samples = Collation(SampleList.wrapping).samples(samples)
        super().__init__(samples, **more)

    def __missing__(self, key: str) -> Any:
        # A loader adds the field only where some samples may not be real.
        if key == "valid" and (vars(self) or size_of(self) is not None):
            return torch.ones(self.get_batch_size(), dtype=torch.bool, device=self._device())
        return vars(self)[key]

    def get_field(self, key: str) -> Any:
        return self[key]

    def get_fields(self, keys: Iterable[str]) -> Self:
        return self._like({key: self.__getattr__(key) for key in keys})

    def add_field(self, key: str, value: Any) -> None:
        """Add a field. A tensor must have one row per sample, unless it has no dimensions."""
        size = size_of(self)
        if isinstance(value, torch.Tensor) and value.ndim and size not in (None, len(value)):
            raise DataError(f"field {key!r} has {len(value)} rows, but the batch has {size} samples")
        if isinstance(value, Field) and size not in (None, value.batch_size):
            raise DataError(f"field {key!r} has {value.batch_size} examples, but the batch has {size} samples")
        self[key] = value

    def get_item_list(self, key: str) -> "SampleList":
        """The field `key` as a batch of one."""
        value = self[key]
        return SampleList([value if isinstance(value, Mapping) else {key: value}])

    def get_batch_size(self) -> int:
        return known_size_of(self)

    def get_device(self) -> torch.device:
        if (device := self._device()) is None:
            raise DataError(f"this batch has no tensor, and so no device: {self.fields()}")
        return device

    def _device(self) -> torch.device | None:
        return next((value.device for value in walk(self) if isinstance(value, torch.Tensor)), None)

    def to(self, device: torch.device | str | int, non_blocking: bool = True) -> Self:
        """A new batch, with the tensors at any depth on `device`."""
        return moved(self, device, non_blocking)

    def pin_memory(self) -> Self:
        dict.update(self, called(self, "pin_memory"))
        return self

    def detach(self) -> Self:
        dict.update(self, called(self, "detach"))
        return self

    def uncollate(self) -> list[Sample]:
        return uncollate(self)

    _example = Sample.wrapping

    def to_tensordict(self) -> Any:
        return to_tensordict(self)

    def __repr__(self) -> str:
        return tree_text(self)


def label_batch(batch: SampleList, dataset_name: str, dataset_type: str) -> None:
    """Make `dataset_name` and `dataset_type` readable. They are no fields, so `model(**batch)` gets neither."""
    vars(batch).update(dataset_name=dataset_name, dataset_type=dataset_type)


def collate(samples: Iterable[Any], *, seed: int | None = None, ids: Iterable[Any] | None = None) -> Any:
    """One batch from dicts, Samples, dataclasses or tuples. Serves as a DataLoader's `collate_fn`.

    None, which a dataset gives for a dropped sample, is left out. Random fields draw by `seed` and by each sample's
    entry in `ids`, or else its position. With neither argument, they draw from torch's generator.
    """
    samples = list(samples)
    kept = [sample for sample in samples if sample is not None]
    if len(kept) == 1 and isinstance(kept[0], SampleList):
        return kept[0]
    if not kept:
        return SampleList()
    seeding = None if seed is None and ids is None else SeedContext(seed or 0)
    indices = None if ids is None else _numbered(list(ids), samples)
    return Collation(SampleList.wrapping, seeding=seeding, indices=indices).samples(kept)


def _numbered(ids: list[Any], samples: list[Any]) -> list[int]:
    if len(ids) != len(samples):
        raise DataError(f"there are {len(ids)} ids for {len(samples)} samples")
    names = [name.tolist() if isinstance(name, torch.Tensor) else name for name in ids]
    return [xxh3_64_intdigest(str(n).encode()) for n, s in zip(names, samples, strict=True) if s is not None]
