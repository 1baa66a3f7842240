"""Taking an epoch over from another number of ranks: its rest is the samples that none of them has had."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mmproc.core.errors import ConfigError
from mmproc.core.rng import SeedContext
from mmproc.core.stats import Stats
from mmproc.datasets.dataset import DatasetView
from mmproc.datasets.sampling import Handover, IndexSchedule, Mark, Ranks, StreamPosition, StreamSchedule
from .state import ORDER, Progress

_SIZES = ("batch_size", "max_tokens")


def as_on_other_ranks(current: dict[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    """This run's identity, with the `old` values of all that may change together with the number of ranks."""
    is_regrouped = any(current[key] != old.get(key) for key in _SIZES)
    return current | {key: old.get(key) for key in ("world_size", "steps_per_epoch", *_SIZES, *[ORDER] * is_regrouped)}


def take_over_indices(
    schedule: IndexSchedule,
    seed: int,
    ranks: Ranks,
    saved: Mapping[int, Progress],
    old: Mapping[str, Any],
    steps: int | None,
    keeps_step: bool,
) -> Progress:
    """The progress from which this rank goes on. `saved` is by old rank, and `old` has the old run's options.

    Unless it `keeps_step`, it starts at the step from which the rest ends just where a whole epoch, or `steps`, would.
    """
    first = _furthest_behind(saved)
    earlier, seeding = first.handover or Handover(first.epoch, 0, ()), SeedContext(seed, first.epoch)
    done = [saved.get(rank, first).step - earlier.step for rank in range(old["world_size"])]
    schedule.handover = None
    if first.finished:
        return _progress(saved, ranks, first.epoch, first.step, None)
    if old.get(ORDER, "") is None or schedule.order_digest(seeding, ranks) is None:
        raise _refusal("its sampler gives each rank its own samples")
    whole = steps or len(schedule.plan(seeding, ranks))
    schedule.handover = handover = Handover(
        first.epoch, 0, (*earlier.rest, (old["batch_size"], old["max_tokens"], done))
    )
    step = first.step if keeps_step else max(whole - len(schedule.plan(seeding, ranks)), 0)
    return _progress(saved, ranks, first.epoch, step, handover._replace(step=step))


def take_over_stream(
    schedule: StreamSchedule,
    view: DatasetView,
    seed: int,
    ranks: Ranks,
    saved: Mapping[int, Progress],
    old: Mapping[str, Any],
    goes_on: bool,
) -> Progress:
    """As `take_over_indices`. If it `goes_on`, this run's epochs continue one another in the stream."""
    first, size = _furthest_behind(saved), old["world_size"]
    went_on = bool(old["steps_per_epoch"] and old["training"])
    if first.finished and not went_on:
        return _progress(saved, ranks, first.epoch, first.step, None)
    if schedule.is_split or any(leaf.stream and leaf.stream.is_split for leaf in view.leaves):
        raise _refusal("its stream gives each rank its own records")
    if any(isinstance(leaf.stream and leaf.stream.origin, Iterator) for leaf in view.leaves):
        raise _refusal("an iterator cannot be read again for each of the earlier ranks")
    before = schedule.with_grouping(
        replace(schedule.grouping, batch_size=old["batch_size"], max_tokens=old["max_tokens"])
    )
    before.rest, before.mark = first.handover and first.handover.rest, None
    places = []
    for rank in range(size):
        own, mark = saved.get(rank, first), saved[rank].mark if rank in saved else None
        if not went_on:
            places.append(
                Mark(own.epoch, own.step - (own.handover.step if own.handover else 0), mark and mark.checkpoint)
            )
        elif mark:
            places.append(mark)
        else:
            position = StreamPosition(before, seed, Ranks(rank, size), old["steps_per_epoch"], False, own.handover)
            position.leave(own.epoch, own.step, is_latest=False)
            places.append(Mark(*position.starts[own.epoch + 1], None))
    number = min(place.number for place in places)
    left = [(place.done, place) if place.number == number else None for place in places]
    rest = number, before.what_is_left(SeedContext(seed, number), left)
    epoch = first.epoch if goes_on else number
    progress = _progress(saved, ranks, epoch, first.step, Handover(epoch, first.step, rest))
    progress.finished &= goes_on
    return progress


def _progress(
    saved: Mapping[int, Progress], ranks: Ranks, epoch: int, step: int, handover: Handover | None
) -> Progress:
    """Rank 0 carries on the counts of all the earlier ranks."""
    stats = sum((each.stats for each in saved.values()), Stats()) if ranks.rank == 0 else Stats()
    first = _furthest_behind(saved)
    return Progress(epoch, step, 0, first.finished, stats, is_of_format_1=first.is_of_format_1, handover=handover)


def _furthest_behind(saved: Mapping[int, Progress]) -> Progress:
    """It also stands for the ranks whose states are not given."""
    return min(saved.values(), key=lambda each: (each.finished, each.step))


def _refusal(cause: str) -> ConfigError:
    return ConfigError(
        f"the loader cannot resume this epoch on another number of ranks, since {cause}. Call `set_epoch`."
    )
