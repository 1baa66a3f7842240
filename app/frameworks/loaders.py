"""Loader helpers that the training frameworks share: sets of options, a fixed length, and reading one batch ahead."""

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
"""These options override those meant for training, so that the loader gives every sample once."""
IN_ORDER = EACH_ONCE | {name: _DEFAULTS[name] for name in ("bucket_by", "bucket_edges", "max_tokens", "pack")}
"""These options give every sample once, in the dataset's order."""


def checked_options(options: Mapping[str, Any] | None, *keys: str, also: tuple[str, ...] = ()) -> dict[str, Any]:
    """Check the names of `build_loader` options now, so that a typo does not stop training later.

    Returns them as plain values. `keys` is the config path for errors, and `also` has further names to accept.
    """
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"must be a mapping of loader options, got {options!r}", *keys)
    known = [*_DEFAULTS, *also]
    for name in options or ():
        if name not in known:
            raise ConfigError(f"there is no loader option {name!r}.{suggest(name, known)}", *keys)
    return dict(to_plain(options or {}))


def with_fixed_length(loader: Loader) -> Loader:
    """Make every epoch as long as `len(loader)`, because trainers plan validation, schedules and resuming by it."""
    if loader.has_length:
        loader.steps_per_epoch = len(loader)
    return loader


class Step(NamedTuple):
    """A batch, with what the loader reported when it gave that batch."""

    batch: Any
    valid_count: int | None
    state: dict[str, Any] | None
    """The position after this batch. None unless the loader is for training."""
    is_last: bool = False


def steps_of(loader: Loader) -> Iterator[Step]:
    """Yield the steps of one epoch. It reads one batch ahead, which is the only way to know the last batch."""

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
