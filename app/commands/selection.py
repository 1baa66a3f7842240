"""The dataset that a command is about."""

from typing import NamedTuple

from omegaconf import DictConfig

from mmproc.core.config import load_config
from mmproc.datasets.config.splits import evaluation_split, find_entry


class Selected(NamedTuple):
    """A loaded config, with the name and split of one of its datasets."""

    config: DictConfig
    name: str
    split: str

    @classmethod
    def of(cls, path: str, overrides: list[str] | None, name: str | None, split: str | None) -> "Selected":
        """Load the config that a command names. Without a `split`, take the first that is not for training."""
        config = load_config(path, overrides)
        name, entry = find_entry(config, name)
        return cls(config, name, split or evaluation_split(entry))
