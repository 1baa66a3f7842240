"""Random draws as a function of seed, epoch, sample and stage name."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

_LOW_BITS = (1 << 32) - 1


class Draws(NamedTuple):
    """One epoch of one run: the source of every seed in it."""

    seed: int = 0
    epoch: int = 0

    @classmethod
    def from_torch(cls) -> "Draws":
        """For a caller that has no seed or epoch to give. It uses up one draw of torch's generator."""
        return cls(int(torch.randint(1 << 62, (), device="cpu")))

    def for_samples(self, stage: str, indices: Iterable[int]) -> list[int]:
        """A 64-bit seed per sample. It goes by the stage's name, so adding a stage changes no other's draws."""
        key = f"{self.seed}/{self.epoch}/{stage}".encode()
        return [xxh3_64_intdigest(key, index) for index in indices]

    def for_group(self, stage: str, indices: Iterable[int] = ()) -> int:
        """One seed for these samples together."""
        return xxh3_64_intdigest(f"{self.seed}/{self.epoch}/{stage}/{list(indices)}".encode())

    def branch(self, name: str) -> "Draws":
        """Draws of the same epoch that have nothing in common with these."""
        return Draws(xxh3_64_intdigest(f"{self.seed}/{name}".encode()), self.epoch)


batch_seed: ContextVar[int | None] = ContextVar("batch_seed", default=None)
"""The seed of the batch processor that is running in a loader."""


def seed_globals(seed: int) -> None:
    """Seed `torch` (on the CPU), `random` and `numpy.random`. Use it inside `borrowed_globals`."""
    # torch and NumPy run the same algorithm on 32 bits of seed; equal seeds would tie their draws together.
    torch.default_generator.manual_seed(seed)
    np.random.seed((seed >> 32) & _LOW_BITS)
    random.seed(seed)


@contextmanager
def borrowed_globals() -> Iterator[None]:
    """Leave the three global generators as they were found."""
    states = torch.default_generator.get_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.default_generator.set_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
