"""Hydra: a composed config whose folders stay right when the job changes its working directory."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from mmproc.core.config import anchored_data_config, as_omegaconf
from mmproc.core.errors import ConfigError
from mmproc.core.plugins import import_extra

import_extra("hydra", "hydra", "mmproc.frameworks.hydra")

from hydra.core.hydra_config import HydraConfig  # noqa: E402


def from_hydra(config: Any = None, **keys: Any) -> DictConfig:
    """Turn a config that Hydra composed into one for `build_dataset`.

    The result has `dataset_config` and `user_dir`, with their interpolations resolved. Relative folders are taken
    from where the program was started, so they stay right when Hydra changes the working directory.

    Args:
        config: The composed config.
        keys: `dataset_config` and `user_dir` by name, in place of `config`. This lets it be a `_target_`.

    Example:
        >>> composed = {"dataset_config": {"shapes": {"data_dir": "demo", "annotations": "captions.jsonl"}}}
        >>> build_dataset(from_hydra(composed))[0].file
        '0000.jpg'
    """
    if (config is None) == (not keys):
        raise ConfigError("from_hydra takes either the composed config, or `dataset_config` and `user_dir` by name")
    config = as_omegaconf(keys or config)
    if "includes" in config:
        raise ConfigError("is not read from a config that Hydra composed. List the files under `defaults`.", "includes")
    if "dataset_config" not in config:
        raise ConfigError(
            f"the config has no `dataset_config`. Its keys are: {list(config)}. A file of a group that holds that key "
            "needs `# @package _global_` as its first line."
        )
    started_in = Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()
    return anchored_data_config(config, started_in)
