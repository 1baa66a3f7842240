"""YAML configs, and the typed params that they are checked against."""

from .loading import anchored_data_config, check_extent, load_config, load_plugins, shipped_configs, with_mmf_env
from .mistakes import Mistakes, check_each
from .origins import naming_origins
from .params import REQUIRED, check_keys, convert, describe_type, param, parse_params, yaml_advice
from .values import as_omegaconf, escaped, merge, require, resolved_config, to_plain
