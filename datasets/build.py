"""Building datasets, and giving processors to datasets that exist."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from ..core.config import as_omegaconf, frozen_text, require
from ..core.errors import config_path
from ..core.files import PathLike
from ..core.registry import registry
from .base import BaseDataset
from .declarations import parse_rules
from .entry import find_entry, is_training, with_split_overrides
from .members import Members
from .sources.opening import wrap_source

AnyDataset = TypeVar("AnyDataset")


def build_dataset(config: Any, name: str | None = None, split: str = "train", *, source: Any = None) -> Any:
    """The dataset `dataset_config.<name>` for one split. `name` may be left out if there is only one.

    `source` takes the place of `annotations`: any sequence, torch dataset or iterable of dicts or tuples.
    """
    name, block = find_entry(config, name)
    with config_path("dataset_config", name):
        merged = with_split_overrides(block, split)
        with config_path("type"):
            cls = (
                registry.get_dataset_class(merged["type"])
                if merged.get("type")
                else registry.datasets().get(name, BaseDataset)
            )
        base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")  # `object`, or such as `list`
        dataset = base.__new__(cls)
        if isinstance(dataset, BaseDataset):
            dataset.configure(name, block, split, None if source is None else wrap_source(source))
        else:
            attach_block(dataset, merged, split, None)
        _initialise(dataset, name, frozen_text(merged), split)
        if isinstance(dataset, BaseDataset) and not dataset.has_own_getitem:
            dataset.pipeline  # noqa: B018 (finds the files and checks the keys now)
    return dataset


def _initialise(dataset: Any, name: str, config: Any, split: str) -> None:
    """Call `__init__` with as much of (config, split) as it takes, or in MMF's order if it starts with a name."""
    if type(dataset).__init__ is object.__init__:
        return
    parameters = list(inspect.signature(dataset.__init__).parameters.values())
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    arguments = (name, config, split) if positional[:1] in (["dataset_name"], ["name"]) else (config, split)
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    dataset.__init__(*(arguments if takes_any else arguments[: len(positional)]))


def attach_processors(
    dataset: AnyDataset,
    config: Any,
    name: str | None = None,
    split: str = "train",
    *,
    data_dir: PathLike | None = None,
) -> AnyDataset:
    """Make each configured processor a member of any dataset, which then calls them itself.

    `config` is a whole config, one dataset's entry, or a `processors:` block. `build_loader` runs the entry's
    `batch_processors`. To have the members run for you, pass the dataset to `build_dataset` as its `source`.
    """
    _, block, path = entry_in(config, name)
    with config_path(*path):
        attach_block(dataset, with_split_overrides(block, split), split, data_dir)
    return dataset


def entry_in(config: Any, name: str | None) -> tuple[str | None, Any, tuple[str, ...]]:
    """The name, entry and config path in a whole config, one dataset's entry, or a `processors:` block."""
    config = as_omegaconf(config)
    if "dataset_config" in config:
        name, block = find_entry(config, name)
        return name, block, ("dataset_config", name)
    is_entry = "processors" in config or "batch_processors" in config
    return name, config if is_entry else {"processors": config}, ()


def attach_block(dataset: Any, block: Mapping[str, Any], split: str, data_dir: PathLike | None) -> None:
    data_dir = data_dir or block.get("data_dir")
    require(data_dir, "data_dir")
    dataset._collate_rules = parse_rules(block.get("collate"))
    Members(block).attach(dataset, data_dir, is_training(split))
