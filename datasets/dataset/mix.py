"""Several datasets as one."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from mmproc.core.errors import ConfigError


class Mix(ConcatDataset[Any]):
    """Datasets that a loader draws from in proportion to `weights`, whatever their sizes.

    Each keeps its own processors. A dataset repeats a sample only after it has given all its others.

    Args:
        datasets: Datasets with indices, which have the same `batch_processors`.
        weights: A number of 0 or more for each. Only their proportions count.
    """

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float]) -> None:
        super().__init__(datasets)
        if len(weights) != len(self.datasets) or not (min(weights) >= 0 and 0 < sum(weights) < float("inf")):
            raise ConfigError(
                f"a Mix of {len(self.datasets)} datasets needs as many weights of 0 or more, got {weights}"
            )
        self.weights = [weight / sum(weights) for weight in weights]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Passes torch's hook on to the parts, so that they know that a DataLoader is asking for `indices`."""
        if type(self).__getitem__ is not ConcatDataset.__getitem__:
            return [self[index] for index in indices]
        samples = []
        for index in map(range(len(self)).__getitem__, indices):
            number = bisect_right(self.cumulative_sizes, index)
            samples += Subset(self.datasets[number], [index - [0, *self.cumulative_sizes][number]]).__getitems__([0])
        return samples
