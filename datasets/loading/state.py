"""A loader's position as plain values, and the check that it is resumed on the same data."""

from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from ...core.config import to_plain
from ...core.errors import ConfigError, DataError
from ...core.iteration import keyed_strings
from ...core.stats import Stats
from ..base import BaseDataset
from ..caching.fingerprint import named_files
from ..encoding import attributes_of, instance_of
from ..entry import Entry
from ..members import members_of
from .fetching import is_built_in_reader, is_concatenation, is_subset

FORMAT_VERSION = 1
# A run may move to another machine, or be resumed to get past a bad file.
_FREE_TO_CHANGE = ("data_dir", "cache", "annotations", "images", "on_error", "max_errors")


@dataclass
class Progress:
    epoch: int = 0
    step: int = 0
    """Tasks done in this epoch."""
    spares: int = 0
    """Spare tasks used up, and with them the place of the next."""
    finished: bool = False
    stats: Stats = field(default_factory=Stats)


def digest(value: Any) -> str:
    return xxh3_64_hexdigest(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())


def describe_dataset(dataset: Any, name: str = "the dataset") -> dict[str, Any]:
    """What a resumed run must have in common with the saved one, under names that explain a difference."""
    if is_subset(dataset):
        return {f"the subset of {name}": digest(np.asarray(dataset.indices))} | describe_dataset(dataset.dataset, name)
    if is_concatenation(dataset):
        parts = [describe_dataset(part, f"part {i} of {name}") for i, part in enumerate(dataset.datasets)]
        return {f"the weights of {name}": getattr(dataset, "weights", None)} | {
            k: v for part in parts for k, v in part.items()
        }
    traits: dict[str, Any] = {}
    source = dataset.records if is_built_in_reader(dataset) else dataset
    traits[f"the number of samples in {name}"] = len(source) if hasattr(source, "__len__") else None
    if is_built_in_reader(dataset):
        traits[f"the content of the records of {name}"] = digest(source.fingerprint())
    if isinstance(dataset, BaseDataset):
        traits[f"the split of {name}"] = dataset.dataset_type
        for key, value in vars(dataset.entry).items():
            # Defaults are left out, so that a state outlives a release that adds a key.
            if key not in (*_FREE_TO_CHANGE, "processors", "batch_processors") and value != getattr(Entry, key, None):
                traits[f"`{key}` in the config of {name}"] = digest(_portable(to_plain(dataset.config[key])))
    if members := members_of(dataset):
        specs = members.specs | members.batch_specs
        traits[f"the processors of {name}"] = list(specs)
        traits |= {
            f"the config of {member!r} in {name}": digest(_portable(vars(spec))) for member, spec in specs.items()
        }
        for member, spec in specs.items():
            files = named_files(
                [v for k, v in keyed_strings(spec.params) if "file" in k or "vocab" in k],
                getattr(dataset, "data_dir", None),
            )
            if contents := sorted(set(map(_content_digest, files))):
                traits[f"a file of {member!r} in {name}"] = digest(contents)
    return traits


def _content_digest(file: Path) -> str:
    """A word list is hashed whole. Of a model, the start and the size will do."""
    with file.open("rb") as stream:
        return xxh3_64_hexdigest(stream.read(1 << 24), file.stat().st_size)


def _portable(value: Any) -> Any:
    """Config values without the folders of absolute paths, or the addresses of objects."""
    if isinstance(value, dict):
        return sorted((str(key), _portable(item)) for key, item in value.items())
    if isinstance(value, list):
        return list(map(_portable, value))
    if isinstance(value, str | PurePath):
        return PurePath(value).name if PurePath(value).is_absolute() else str(value)
    return value if isinstance(value, int | float | None) else type(value).__qualname__


def save(progress: Progress, rank: int, traits: Mapping[str, Any]) -> dict[str, Any]:
    stats = progress.stats
    return {
        "version": FORMAT_VERSION,
        "epoch": progress.epoch,
        "step": progress.step,
        "spares": progress.spares,
        "finished": progress.finished,
        "rank": rank,
        "stats": {
            "read": stats.read,
            "kept": stats.kept,
            "dropped": dict(stats.dropped),
            "counters": dict(stats.counters),
            "skipped": dict(stats.skipped),
            "custom": {
                member: {
                    "module": type(own).__module__,
                    "class": type(own).__qualname__,
                    "fields": deepcopy(attributes_of(own)),
                }
                for member, own in stats.custom.items()
            },
        },
        "traits": dict(traits),
    }


def read(state: Any, rank: int) -> tuple[Progress, dict[str, Any]]:
    """The position and traits. Another rank's state has the same position, but its counts are that rank's."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise ConfigError("this is not the state of an mmproc loader: it has no `version`")
    if version > FORMAT_VERSION:
        raise ConfigError(f"the loader's state has format version {version}, from a later mmproc. Upgrade mmproc.")
    try:
        progress = Progress(int(state["epoch"]), int(state["step"]), finished=bool(state["finished"]))
        if state["rank"] == rank:
            saved = state["stats"]
            custom = {member: _statistic(own) for member, own in saved["custom"].items()}
            progress.stats = Stats(
                saved["read"],
                saved["kept"],
                Counter(saved["dropped"]),
                Counter(saved["counters"]),
                custom,
                Counter(saved["skipped"]),
            )
            progress.spares = int(state["spares"])
        return progress, dict(state["traits"])
    except (KeyError, TypeError) as error:
        raise ConfigError(f"the loader's state is damaged: {type(error).__name__}: {error}") from None


def _statistic(saved: Mapping[str, Any]) -> Any:
    try:
        return instance_of(saved["module"], saved["class"], deepcopy(saved["fields"]))
    except DataError as error:
        raise ConfigError(f"the loader's state has statistics that cannot be read: {error}") from None


def first_difference(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Between two sets of traits, in words."""
    for name in (*current, *saved):
        before, now = saved.get(name), current.get(name)
        if before != now:
            is_digest = any(isinstance(value, str) and len(value) == 16 for value in (before, now))
            return f"{name} has changed" if is_digest else f"{name} was {before!r} and is now {now!r}"
    return None
