"""Where one sample's draws come from."""

import random
from typing import Any

import torch


class Dice:
    """Draws from torch and from Python's `random`: from the global generators until it is seeded."""

    def __init__(self) -> None:
        self._generator: torch.Generator | None = None
        self._real = torch.empty((), device="cpu")
        self._whole = torch.empty((), dtype=torch.int64, device="cpu")
        self._seed: int | None = None
        self._python: Any = random

    def seed(self, seed: int) -> None:
        """From here on, it draws what the global generators would after `seed_globals(seed)`."""
        self._generator = (self._generator or torch.Generator()).manual_seed(seed)
        self._seed, self._python = seed, None

    @property
    def python(self) -> random.Random:
        # Made on demand, since most chains never ask.
        self._python = self._python or random.Random(self._seed)
        return self._python

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return self._real.uniform_(low, high, generator=self._generator).item()

    def log_uniform(self, low: float, high: float) -> float:
        return self._real.uniform_(low, high, generator=self._generator).exp_().item()

    def up_to(self, most: int) -> int:
        return int(self._whole.random_(0, most + 1, generator=self._generator).item())
