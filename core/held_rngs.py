"""The random generators that a user's code holds. Workers get copies of them, so unseeded they would repeat."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from mmproc.core.reachable import DATA, attributes, reachable

_KINDS = (
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    np.random.SeedSequence,
    torch.Generator,
    random.Random,
)


class HeldRng:
    """One generator of NumPy, torch or `random`. Its `name` keeps its numbers apart from those of the others."""

    def __init__(self, rng: Any, name: str) -> None:
        self._rng, self.name = rng.bit_generator if isinstance(rng, np.random.Generator) else rng, name

    def get_state(self) -> Any:
        rng = self._rng
        if isinstance(rng, np.random.RandomState):
            return rng.get_state(legacy=False)
        if isinstance(rng, torch.Generator):
            return rng.get_state().numpy()
        return rng.getstate() if isinstance(rng, random.Random) else rng.state

    def set_state(self, state: Any) -> None:
        rng = self._rng
        if isinstance(rng, np.random.SeedSequence):
            type(rng).__init__(rng, **state)
        elif isinstance(rng, np.random.BitGenerator):
            rng.state = state
        elif isinstance(rng, random.Random):
            rng.setstate(state)
        else:
            rng.set_state(torch.from_numpy(state) if isinstance(rng, torch.Generator) else state)

    def seed(self, seed: int) -> None:
        rng, seed = self._rng, xxh3_64_intdigest(self.name.encode(errors="replace"), seed)
        if isinstance(rng, torch.Generator):
            rng.manual_seed(seed)
        elif isinstance(rng, random.Random):
            rng.seed(seed)
        elif isinstance(rng, np.random.SeedSequence):
            type(rng).__init__(rng, seed)
        elif isinstance(rng, np.random.BitGenerator):
            rng.state = type(rng)(seed).state
        elif isinstance(bits := rng._bit_generator, np.random.MT19937):
            rng.seed(seed >> 32)
        else:
            rng.set_state(type(bits)(seed).state | {"has_gauss": 0, "gauss": 0.0})


class HeldRngs:
    """Remembers the generators that one object can reach, since looking for them takes too long for each sample."""

    def __init__(self) -> None:
        self._attributes: list[int] | None = None
        self._found: list[HeldRng] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldRngs, ()

    def forget(self) -> None:
        """Look again next time. Without this, it does so only when an attribute of the owner itself is replaced."""
        self._attributes = None

    def of(self, owner: Any) -> Sequence[HeldRng]:
        now = [id(value) for value in attributes(owner).values() if not issubclass(type(value), DATA)]
        if now != self._attributes:
            self._attributes, self._found = now, _held_by(owner)
        return self._found


def _held_by(owner: Any) -> list[HeldRng]:
    global_ones = (random._inst, np.random.mtrand._rand, torch.default_generator)
    found, names = [], dict[bytes, str]()
    for path, rng in reachable(owner, _KINDS):
        is_ours = type(rng).__module__.startswith("mmproc.")
        if not (is_ours or isinstance(rng, random.SystemRandom) or rng in global_ones):
            found.append(held := HeldRng(rng, path))
            # Generators in the same state stay in step, as when one flips a picture and the other its mask.
            held.name = names.setdefault(pickle.dumps(held.get_state()), path)
            if isinstance(rng, np.random.Generator) and isinstance(
                parent := rng.bit_generator.seed_seq, np.random.SeedSequence
            ):
                found.append(HeldRng(parent, f"{held.name}.spawn"))  # `spawn` makes children of this, not of the state.
    return found
