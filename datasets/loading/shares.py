"""A dataset in its own order, for passes that are no training: in batches, or in shares that workers do alone."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from ...core.iteration import groups_of
from ...core.randomness import Draws
from .fetching import draws_of, stream_of
from .sampling import Grouping
from .schedule import IndexSchedule, Ranks, Task
from .streaming import StreamSchedule, seeded_scan

_TRIAL_SAMPLES = 16


class Share(NamedTuple):
    """The parts `first`, `first + step` and so on, of one file of a stream. Indexed data is all in file 0."""

    file: int
    first: int
    step: int

    def __str__(self) -> str:
        return f"part {self.first} of file {self.file}"


def tasks_in_order(dataset: Any, batch_size: int) -> Iterator[Task]:
    """The first epoch, unshuffled and on one rank."""
    grouping, ranks, stream = Grouping(batch_size), Ranks(0, 1), stream_of(dataset)
    if stream is None:
        return IndexSchedule(dataset, grouping, ranks).tasks(draws_of(dataset))
    return StreamSchedule(dataset, stream, grouping, ranks, 1).tasks(draws_of(dataset))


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
    parts = enumerate(groups_of(seeded_scan(stream, share.file, draws), part_size))
    return islice(parts, share.first, None, share.step)


def trial_samples(dataset: Any, most: int = _TRIAL_SAMPLES) -> list[Any]:
    """A few, spread over the dataset if it has indices. None of a user's iterator, which looking could use up."""
    if (stream := stream_of(dataset)) is None:
        return list(range(0, len(dataset), max(len(dataset) // most, 1)))[:most]
    return [] if stream.runs_user_code else list(islice(stream.scan(0), most))
