"""The seeds and counts for our datasets while a user's `__getitem__` reads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from mmproc.core.rng import SeedContext, preserve_global_rngs, seed_global_rngs
from mmproc.core.stats import Stats


@dataclass
class FetchScope:
    """A user's `__getitem__` runs inside one. Any of our datasets that it reads takes its seeds from here."""

    seeding: SeedContext
    stats: Stats | None
    """Where their counts go, if the loader takes them."""
    _index: int = 0
    _reads: int = 0

    def begin(self, index: int, stage: str = "__getitem__") -> None:
        """Start on a sample, and seed the global generators for it."""
        self._index, self._reads = index, 0
        seed_global_rngs(self.seeding.for_samples(stage, [index])[0])

    def seeding_for(self, samples: list[Any]) -> SeedContext:
        """A sample that is only passed on keeps its seeds. A second view of it, or another sample, gets new ones."""
        self._reads += 1
        is_passed_on = self._reads == 1 and samples == [self._index]
        return self.seeding if is_passed_on else self.seeding.branch(f"read {self._reads} for {self._index}")


current_scope: ContextVar[FetchScope | None] = ContextVar("fetch_scope", default=None)


@contextmanager
def fetch_scope(seeding: SeedContext, stats: Stats | None = None) -> Iterator[FetchScope]:
    token = current_scope.set(scope := FetchScope(seeding, stats))
    try:
        with preserve_global_rngs():
            yield scope
    finally:
        current_scope.reset(token)
