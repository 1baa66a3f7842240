"""What the training frameworks all need of a loader: options by purpose, a fixed length, and a look ahead."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmproc.core.config import to_plain
from mmproc.core.errors import ConfigError, suggest
from mmproc.datasets import Loader, build_loader

_DEFAULTS = {
    name: each.default for name, each in inspect.signature(build_loader).parameters.items() if name != "dataset"
}
_SAMPLING = ("shuffle", "drop_last", "num_samples", "weights", "sampler", "batch_sampler", "sampler_is_split")

EACH_ONCE = {name: _DEFAULTS[name] for name in _SAMPLING}
"""Over options that were meant for training, these give every sample once."""
IN_ORDER = EACH_ONCE | {name: _DEFAULTS[name] for name in ("bucket_by", "bucket_edges", "max_tokens")}
"""And these give them in the dataset's order too."""


def checked_options(options: Mapping[str, Any] | None, *keys: str, also: tuple[str, ...] = ()) -> dict[str, Any]:
    """Arguments of `build_loader` as plain values, so that a typo shows now and not when training gets there."""
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"must be a mapping of loader options, got {options!r}", *keys)
    known = [*_DEFAULTS, *also]
    for name in options or ():
        if name not in known:
            raise ConfigError(f"there is no loader option {name!r}.{suggest(name, known)}", *keys)
    return dict(to_plain(options or {}))


def with_fixed_length(loader: Loader) -> Loader:
    """Trainers plan validation, schedules and resuming by `len`, so no epoch may be shorter than it said."""
    if loader.has_length:
        loader.steps_per_epoch = len(loader)
    return loader


class Step(NamedTuple):
    batch: Any
    valid_count: int | None
    state: dict[str, Any] | None
    """Of a training loader: the position after this batch."""
    is_last: bool = False


def steps_of(loader: Loader) -> Iterator[Step]:
    """One epoch. The loader runs a batch ahead, which is the only way to know the last."""

    def position() -> dict[str, Any] | None:
        return loader.state_dict() if loader.training else None

    held = None
    for batch in loader:
        step = Step(batch, loader.valid_count, position())
        if held is not None:
            yield held
        held = step
    if held is not None:
        yield held._replace(state=position(), is_last=True)
