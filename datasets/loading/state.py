"""A loader's position as plain values, and the check that it is resumed on the same data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from mmproc.core.encoding import attributes_of, instance_of
from mmproc.core.errors import ConfigError, DataError
from mmproc.core.processor import dependencies_of
from mmproc.core.stats import Stats
from mmproc.datasets.dataset import CONTENT, DatasetView, short_digest
from mmproc.datasets.sampling import Handover, Mark
from .state_format_1 import upgrade_format_1

FORMAT_VERSION = 2
ORDER = "the order of the samples"
_COUNTERS = ("dropped", "counters", "skipped", "sources")
_UNDECLARED = "a file that is named by a param of "


@dataclass
class Progress:
    epoch: int = 0
    step: int = 0
    """Tasks done in this epoch."""
    fallback_tasks: int = 0
    """Fallback tasks used up in this epoch."""
    finished: bool = False
    stats: Stats = field(default_factory=Stats)
    stream_start: tuple[int, int] | None = None
    """Where in the stream this epoch began, if epochs go on from one another."""
    is_of_format_1: bool = False
    """This epoch was begun by a release that wrote format 1, and keeps the plan that it had there."""
    mark: Mark | None = None
    """This rank's place in a stream."""
    handover: Handover | None = None


def file_identity(view: DatasetView) -> dict[str, str]:
    """A digest of the files of each processor that has any, from its record of dependencies."""
    found = {}
    for name, leaf in view.named_leaves():
        for member, processor in leaf.processors.items():
            files = [file for file in dependencies_of(processor).files if file.affects_samples and file.as_built]
            for start, is_declared in (("a file of ", True), (_UNDECLARED, False)):
                if checksums := [file.checksums() for file in files if file.is_declared == is_declared]:
                    found[f"{start}{member!r} in {name}"] = short_digest(checksums)
    return found


def save(progress: Progress, rank: int, identity: Mapping[str, Any]) -> dict[str, Any]:
    stats = progress.stats
    custom = {
        member: {"module": type(own).__module__, "class": type(own).__qualname__, "fields": attributes_of(own)}
        for member, own in stats.custom.items()
    }
    counts = {key: dict(getattr(stats, key)) for key in _COUNTERS}
    return {
        "version": FORMAT_VERSION,
        "epoch": progress.epoch,
        "step": progress.step,
        "spares": progress.fallback_tasks,
        "finished": progress.finished,
        "stream_start": progress.stream_start and list(progress.stream_start),
        "is_of_format_1": progress.is_of_format_1,
        "rank": rank,
        "mark": _as_lists(progress.mark),
        "handover": _as_lists(progress.handover),
        "stats": {"read": stats.read, "kept": stats.kept, **counts, "custom": deepcopy(custom)},
        "traits": dict(identity),
    }


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, tuple | list) else value


def read(state: Any, rank: int | None, view: DatasetView) -> tuple[Progress, dict[str, Any]]:
    """The position, and the identity of the run. Another `rank`'s state gives no counts; None is its own."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise ConfigError("this is not the state of an mmproc loader: it has no `version`")
    if version > FORMAT_VERSION:
        raise ConfigError(f"the loader's state has format version {version}, from a later mmproc. Upgrade mmproc.")
    try:
        rank = state["rank"] if rank is None else rank
        progress = Progress(int(state["epoch"]), int(state["step"]), finished=bool(state["finished"]))
        progress.is_of_format_1 = version == 1 or state["is_of_format_1"]
        if progress.is_of_format_1:  # Each epoch read a stream from its start.
            progress.stream_start = progress.epoch, 0
        elif state["rank"] == rank and state["stream_start"]:
            progress.stream_start = tuple(state["stream_start"])
        if state["rank"] == rank:
            saved = state["stats"]
            custom = {member: _statistic(own) for member, own in saved["custom"].items()}
            counters: dict[str, Any] = {key: Counter(saved.get(key)) for key in _COUNTERS}
            progress.stats = Stats(saved["read"], saved["kept"], custom=custom, **counters)
            progress.fallback_tasks = int(state["spares"])
            progress.mark = state.get("mark") and Mark(*state["mark"])
        progress.handover = state.get("handover") and Handover(*deepcopy(state["handover"]))
        identity = dict(state["traits"])
        return progress, identity if version > 1 else upgrade_format_1(identity, view, file_identity(view))
    except (KeyError, TypeError) as error:
        raise ConfigError(f"the loader's state is damaged: {type(error).__name__}: {error}") from None


def read_all(states: Sequence[Any], view: DatasetView) -> dict[int, Progress]:
    """The position of each rank whose state is given."""
    found = [read(each, None, view) for each in states]
    for progress, identity in found[1:]:
        if (progress.epoch, identity.get("world_size")) != (found[0][0].epoch, found[0][1].get("world_size")):
            raise ConfigError("the loader cannot resume from these states, which are not of one epoch of one run")
    return {each["rank"]: progress for each, (progress, _) in zip(states, found, strict=True)}


def _statistic(saved: Mapping[str, Any]) -> Any:
    try:
        return instance_of(saved["module"], saved["class"], deepcopy(saved["fields"]))
    except DataError as error:
        raise ConfigError(f"the loader's state has statistics that cannot be read: {error}") from None


def first_difference(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """The first difference between the identities of two runs, in words."""
    for name in (*current, *saved):
        before, now = saved.get(name), current.get(name)
        # These are left out by an earlier release, or by a run that is told more, which is no change of the data.
        if before != now and not (None in (before, now) and name.startswith((ORDER, _UNDECLARED, CONTENT))):
            is_digest = any(isinstance(value, str) and len(value) == 16 for value in (before, now))
            advice = ". If the processor does not read it, set `file_dependencies` on its class"
            change = f"{name} has changed" if is_digest else f"{name} was {before!r} and is now {now!r}"
            return change + advice * name.startswith(_UNDECLARED)
    return None
