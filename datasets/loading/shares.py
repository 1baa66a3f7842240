"""A dataset cut into numbered parts, and those into shares that workers can do with no word from each other."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any, NamedTuple

from ...core.randomness import Draws
from .fetching import stream_of
from .sampling import Grouping
from .schedule import Ranks
from .streaming import StreamSchedule

_TRIAL_SAMPLES = 16


class Share(NamedTuple):
    """The parts `first`, `first + step` and so on, of one file of a stream. Indexed data is all in file 0."""

    file: int
    first: int
    step: int

    def __str__(self) -> str:
        return f"part {self.first} of file {self.file}"


def groups_of(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while group := list(islice(items, size)):
        yield group


def shares_of(dataset: Any, part_size: int, workers: int) -> list[Share]:
    if (stream := stream_of(dataset)) is None:
        parts = -(-len(dataset) // part_size)
        return [Share(0, part, parts) for part in range(parts)]
    # With fewer files than workers, several scan one file, and each processes its own parts of it.
    step = 1 if stream.runs_user_code else max(workers // stream.shard_count, 1)
    return [Share(file, first, step) for file in range(stream.shard_count) for first in range(step)]


def parts_in(share: Share, dataset: Any, part_size: int, draws: Draws) -> Iterator[tuple[int, list[Any]]]:
    """Each part's number, and its indices or raw records."""
    if (stream := stream_of(dataset)) is None:
        start = share.first * part_size
        return iter([(share.first, list(range(start, min(start + part_size, len(dataset)))))])
    stream.set_epoch(draws.epoch)
    parts = zip(
        count(),
        groups_of(StreamSchedule(dataset, stream, Grouping(1), Ranks(0, 1), 1)._scan(share.file, draws), part_size),
    )
    return islice(parts, share.first, None, share.step)


def trial_samples(dataset: Any, most: int = _TRIAL_SAMPLES) -> list[Any]:
    """A few, spread over the dataset if it has indices. None of a user's iterator, which looking could use up."""
    if (stream := stream_of(dataset)) is None:
        return list(range(0, len(dataset), max(len(dataset) // most, 1)))[:most]
    return [] if stream.runs_user_code else list(islice(stream.scan(0), most))
