"""Hydra: a composed config whose folders stay right when the job changes its working directory."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from mmproc.core.config import anchored_data_config, as_omegaconf
from mmproc.core.errors import ConfigError
from mmproc.core.extras import import_extra

import_extra("hydra", "hydra", "mmproc.frameworks.hydra")

from hydra.core.hydra_config import HydraConfig  # noqa: E402


def from_hydra(config: Any = None, **keys: Any) -> DictConfig:
    """`dataset_config` and `user_dir`, resolved, with folders relative to where the program was started.

    As a `_target_`, it takes those two as its keys.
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
    return anchored_data_config(
        config, Path(HydraConfig.get().runtime.cwd if HydraConfig.initialized() else Path.cwd())
    )
