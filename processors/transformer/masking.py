"""BERT's masking: of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay."""

from collections.abc import Iterable

import numpy as np

NO_LABEL = -1


class Masker:
    """Chooses the targets and masks them. Special tokens are never targets or replacements."""

    def __init__(self, vocab_size: int, mask_id: int, special_ids: Iterable[int]) -> None:
        self.vocab_size, self._mask_id = vocab_size, mask_id
        self._specials = np.array(sorted({mask_id, *special_ids}))
        # How many ordinary ids lie below each special one.
        self._ordinary_below = self._specials - np.arange(len(self._specials))
        self.ordinary_count = vocab_size - int((self._specials < vocab_size).sum())

    def __call__(
        self, ids: np.ndarray, real: np.ndarray, uniforms: np.ndarray, probability: float, at_least_one: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the masked ids, and a boolean array that marks the targets.

        `real` is false on padding. `uniforms` has two random numbers in [0, 1) for each id.
        """
        eligible = real.copy()
        eligible[real] = ~np.isin(ids[real], self._specials)
        for_choice, for_action = uniforms[..., 0], uniforms[..., 1]
        chosen = eligible & (for_choice < probability)
        if at_least_one and probability and eligible.any() and not chosen.any():
            chosen.flat[np.where(eligible, for_choice, 1).argmin()] = True
        # The first decimal digit decides the action: 0 to 7 mask, 8 replaces, 9 keeps. The rest picks the replacement.
        digit, rest = np.divmod(for_action[chosen] * 10, 1)
        rank = (rest * self.ordinary_count).astype(np.int64)
        random_ids = rank + np.searchsorted(self._ordinary_below, rank, side="right")
        masked = ids.copy()
        masked[chosen] = np.where(digit < 8, self._mask_id, np.where(digit == 8, random_ids, ids[chosen]))
        return masked, chosen
