"""Where one sample's draws come from."""

import random
from typing import Any

import torch

from .geometry import Dice


class SampleDice(Dice):
    """Draws from torch and from Python's `random`: from the global generators until it is seeded."""

    def __init__(self) -> None:
        super().__init__()
        self._seed: int | None = None
        self._python: Any = random

    def seed(self, seed: int) -> None:
        """From here on, it draws what the global generators would after `seed_globals(seed)`."""
        self.generator = (self.generator or torch.Generator()).manual_seed(seed)
        self._seed, self._python = seed, None

    @property
    def python(self) -> random.Random:
        # Made on demand, since most chains never ask.
        self._python = self._python or random.Random(self._seed)
        return self._python
