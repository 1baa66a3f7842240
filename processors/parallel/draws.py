"""A stream of random numbers for each sample."""

import random
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from ...core.processor import Columns


def sample_seeds(columns: Columns) -> list[int]:
    """The pipeline's, or in a direct call, seeds from torch's global generator."""
    return columns.seeds or torch.randint(1 << 62, (columns.size,), device="cpu").tolist()


class HashDice(random.Random):
    """Each draw is a hash of the one before. Seeding Python's own generator would cost more than a sample's work."""

    def __init__(self, seed: int, purpose: str = "") -> None:
        self._state, self._purpose = seed, purpose.encode()

    def getrandbits(self, k: Any) -> int:
        """At most 64."""
        self._state = state = xxh3_64_intdigest(self._purpose, self._state)
        return state >> (64 - k)

    def random(self) -> float:
        self._state = state = xxh3_64_intdigest(self._purpose, self._state)
        return (state >> 11) * 2**-53

    def positions(self, length: int, amount: int) -> set[int]:
        """`amount` different positions below `length`, with one draw each (Floyd's method)."""
        chosen: set[int] = set()
        for last in range(length - amount, length):
            position = self.getrandbits(64) % (last + 1)
            chosen.add(last if position in chosen else position)
        return chosen
