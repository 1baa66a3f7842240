"""Several datasets as one."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset

from ..core.errors import ConfigError


class Mix(ConcatDataset[Any]):
    """Datasets that a loader draws from in proportion to `weights`, whatever their sizes.

    Each keeps its own processors. A dataset repeats a sample only after it has given all its others.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float]) -> None:
        super().__init__(datasets)
        if len(weights) != len(self.datasets) or not (min(weights) >= 0 and 0 < sum(weights) < float("inf")):
            raise ConfigError(
                f"a Mix of {len(self.datasets)} datasets needs as many weights of 0 or more, got {weights}"
            )
        self.weights = [weight / sum(weights) for weight in weights]
