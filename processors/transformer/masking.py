"""BERT's masking: of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay."""

from collections.abc import Iterable

import numpy as np

NO_LABEL = -1


class Masker:
    """Special tokens are never chosen, and never drawn as replacements."""

    def __init__(self, vocab_size: int, mask_id: int, special_ids: Iterable[int]) -> None:
        self.vocab_size, self._mask_id = vocab_size, mask_id
        self._specials = np.array(sorted({mask_id, *special_ids}))
        # How many ordinary ids lie below each special one.
        self._ordinary_below = self._specials - np.arange(len(self._specials))
        self.ordinary_count = vocab_size - int((self._specials < vocab_size).sum())

    def __call__(
        self, ids: np.ndarray, real: np.ndarray, draws: np.ndarray, probability: float, at_least_one: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The masked ids, and where the targets are. `real` is false on padding; `draws` has two numbers per id."""
        eligible = real.copy()
        eligible[real] = ~np.isin(ids[real], self._specials)
        luck, second = draws[..., 0], draws[..., 1]
        chosen = eligible & (luck < probability)
        if at_least_one and probability and eligible.any() and not chosen.any():
            chosen.flat[np.where(eligible, luck, 1).argmin()] = True
        # The second number decides what happens, and where it lies in its tenth picks the replacement.
        tenth, within = np.divmod(second[chosen] * 10, 1)
        rank = (within * self.ordinary_count).astype(np.int64)
        random_ids = rank + np.searchsorted(self._ordinary_below, rank, side="right")
        masked = ids.copy()
        masked[chosen] = np.where(tenth < 8, self._mask_id, np.where(tenth == 8, random_ids, ids[chosen]))
        return masked, chosen
