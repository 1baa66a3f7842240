"""Finding a dataset's entry in a config, and applying the overrides and files of one split."""

from collections.abc import Mapping
from typing import Any

from mmproc.core.config import as_omegaconf, convert, load_plugins, merge, to_plain
from mmproc.core.errors import ConfigError, config_path, nearest, suggest

_PER_SPLIT = ("annotations", "images")
_ROLES = {"src", "tgt", "align", "questions", "answers", "ocr"}


def is_training(block: Mapping[str, Any], split: str) -> bool:
    """The `training` key of a block with its split's overrides. By default, whether the name starts with `train`."""
    with config_path("training"):
        told: bool | None = convert(block.get("training"), bool | None)
    return split.lower().startswith("train") if told is None else told


def has_own_data(block: Mapping[str, Any], split: str) -> bool:
    """Whether the entry names files for this split. An entry that names no files needs only an override for it."""
    merged, own = with_split_overrides(block, split), (block.get("splits") or {}).get(split)
    key = "annotations" if merged.get("annotations") else "images"
    files = merged.get(key)
    return bool(isinstance(files, dict) and files.get(split)) or (own is not None and (key in own or not files))


def evaluation_split(block: Mapping[str, Any]) -> str:
    """The first split that is not for training, if one can be built."""
    listed = [name for key in _PER_SPLIT if _by_split(block.get(key)) for name in block[key]]
    names = [*listed, *(block.get("splits") or ())]
    usable = [name for name in names if has_own_data(block, name)] if listed else names
    return str(min(usable, key=lambda name: is_training(with_split_overrides(block, name), name), default="train"))


def find_entry(config: Any, name: str | None) -> tuple[str, Any]:
    """The dataset's name and its block, with the config's plugins loaded."""
    config = as_omegaconf(config)
    load_plugins(config)
    datasets = config.get("dataset_config")
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError(f"the config has no `dataset_config` with a dataset in it. Its keys are: {list(config)}")
    if name is None and len(datasets) > 1:
        raise ConfigError(f"name one of the datasets: {', '.join(map(str, datasets))}", "dataset_config")
    name = str(next(iter(datasets))) if name is None else name
    if name not in datasets:
        raise ConfigError(f"there is no dataset {name!r}.{suggest(name, datasets)}", "dataset_config")
    return name, to_plain(datasets[name])


def with_split_overrides(block: Any, split: str) -> dict[str, Any]:
    block = convert(to_plain(block) or {}, dict[str, Any])
    overrides = convert({"splits": block.pop("splits", None) or {}}, dict[str, dict[str, dict[str, Any] | None]])
    listed = {name for key in _PER_SPLIT if _by_split(block.get(key)) for name in block[key]}
    for name in overrides["splits"]:
        own_files = any(key in (overrides["splits"][name] or ()) for key in _PER_SPLIT)
        if (
            listed
            and name not in listed
            and not own_files
            and (match := _near_split(name, listed, overrides["splits"]))
        ):
            raise ConfigError(f"there is no split {name!r}. Did you mean {match!r}?", "splits", name)
    merged: dict[str, Any] = merge(block, overrides["splits"].get(split) or {})
    return merged


def _near_split(name: str, listed: set[str], overridden: Mapping[str, Any]) -> str | None:
    """An override for a split that has no files is harmless, unless it was meant for one that has."""
    return nearest(name, listed - set(overridden) - {"train"}, cutoff=0.45)


def with_split_files(block: dict[str, Any], split: str) -> dict[str, Any]:
    """The block with only this split's `annotations` and `images`."""
    chosen = dict(block)
    for key in _PER_SPLIT:
        if _by_split(block.get(key)):
            available = [name for name, files in block[key].items() if files]
            if split not in available:
                raise ConfigError(f"there is no split {split!r}.{suggest(split, available)}", key)
            chosen[key] = block[key][split]
    if isinstance(chosen.get("images"), list) and len(set(map(str, chosen["images"]))) == 1:
        chosen["images"] = chosen["images"][0]  # MMF lists the folder once per annotation file.
    return chosen


def _by_split(files: Any) -> bool:
    return isinstance(files, dict) and not (files and files.keys() <= _ROLES)


def entry_in(config: Any, name: str | None) -> tuple[str | None, Any, tuple[str, ...]]:
    """The name, entry and config path in a whole config, one dataset's entry, or a `processors:` block."""
    config = as_omegaconf(config)
    if "dataset_config" in config:
        name, block = find_entry(config, name)
        return name, block, ("dataset_config", name)
    is_entry = "processors" in config or "batch_processors" in config
    return name, config if is_entry else {"processors": config}, ()
