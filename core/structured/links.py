"""What the fields of one batch share: the groups that indices point into, and the seeds."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from mmproc.core.errors import suggest
from mmproc.core.rng import SeedContext
from .place import Place


class Links:
    def __init__(self, seeding: SeedContext | None, indices: Sequence[int] | None) -> None:
        self._seeding, self._indices = seeding, indices
        self._groups: dict[str, tuple[str, torch.Tensor]] = {}
        self.waiting: list[Callable[[], None]] = []
        """Work for when the whole tree is collated, since a group may come after the indices into it."""

    def add_group(self, name: str, counts: torch.Tensor, place: Place) -> None:
        if name in self._groups:
            raise place.fault(0, f"names the group {name!r} here, and in field {self._groups[name][0]!r} too")
        self._groups[name] = place.path, counts

    def counts_of(self, name: str, place: Place) -> torch.Tensor:
        """Each sample's number of rows in the group."""
        if name not in self._groups:
            raise place.fault(0, f"points into {name!r}, but no field has that group.{suggest(name, self._groups)}")
        return self._groups[name][1]

    @cached_property
    def seeding(self) -> SeedContext:
        """Outside a loader, the caller's generator decides. It is left alone unless a field is random."""
        return self._seeding or SeedContext.from_torch()

    def seeds(self, name: str, size: int, by_sample: bool, by_batch: bool) -> list[int]:
        indices = range(size) if self._indices is None else self._indices
        if by_batch:
            name = f"{name}/{self.seeding.for_group(name, indices)}"
        return self.seeding.for_samples(name, indices if by_sample else [0] * size)
