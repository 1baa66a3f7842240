"""Which records of a stream a rank reads in one pass, and what is left when the ranks stop in the middle of one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple

from mmproc.core.background import in_background
from mmproc.core.errors import DataError
from mmproc.core.rng import SeedContext, preserve_rngs
from mmproc.datasets.sources.objects import as_record, exact_parts, plain_digest
from mmproc.datasets.sources.records import NUMBERS_PER_FILE, START, Seek, Stream, Streamed
from .ranks import Ranks, in_process_group

READ_CHUNK_SIZE = 32
_MAX_SHARING_RANKS = 8
"""Up to this many ranks that take over all read the shards that were begun, which makes their shares exactly even."""


class Part(NamedTuple):
    """Some records of a shard, by their numbers in it. By default, all."""

    shard: int
    seek: Seek = START
    """Where reading may begin."""
    first: int = 0
    only: frozenset[int] | None = None
    turns: tuple[tuple[int, int, int], ...] = ()
    """For each `(period, start, stop)`, the number's remainder must lie in that range."""
    any_of: tuple["Part", ...] = ()

    def has(self, number: int) -> bool:
        return (
            number >= self.first
            and (self.only is None or number in self.only)
            and all(start <= number % period < stop for period, start, stop in self.turns)
            and (not self.any_of or any(part.has(number) for part in self.any_of))
        )

    def as_plain(self) -> Any:
        if self == Part(self.shard):
            return self.shard
        only = None if self.only is None else sorted(self.only)
        return [*self[:3], only, self.turns, [part.as_plain() for part in self.any_of]]

    @classmethod
    def from_plain(cls, plain: Any) -> "Part":
        if isinstance(plain, int):
            return cls(plain)
        shard, seek, first, only, turns, any_of = plain
        inner = tuple(map(cls.from_plain, any_of))
        return cls(shard, Seek(*seek), first, only and frozenset(only), tuple(map(tuple, turns)), inner)


def parts_holding(items: Iterable[Streamed]) -> list[Part]:
    """The parts that are just these `items`."""
    by_shard: dict[int, list[Seek]] = {}
    for item in items:
        by_shard.setdefault(item.number // NUMBERS_PER_FILE, []).append(item.seek)
    return [Part(shard, min(own), only=frozenset(each.number for each in own)) for shard, own in by_shard.items()]


def read_parts(stream: Stream, parts: Sequence[Part], seeding: SeedContext) -> Iterator[Iterator[Streamed]]:
    """The records of each part in turn."""
    with closing(stream.scans([(part.shard, part.seek) for part in parts])) as scans:
        for part, items in zip(parts, scans, strict=True):
            items = seeded(stream, items, seeding) if stream.runs_user_code else items
            if part != Part(part.shard):
                items = _those_in(part, items)
            yield items


def _those_in(part: Part, items: Iterator[Streamed]) -> Iterator[Streamed]:
    found = (item for item in items if part.has(item.number % NUMBERS_PER_FILE))
    return islice(found, None if part.only is None else len(part.only))


def seeded(stream: Stream, items: Iterator[Streamed], seeding: SeedContext) -> Iterator[Streamed]:
    """A user's iterator is seeded alike on all ranks, so that one which shuffles itself still splits cleanly.

    A lone rank's background thread leaves the generators to the trainer. The iterator cannot move to another process,
    where it would lose its state.
    """
    block = 0
    while True:
        is_seeded = stream.runs_user_code and (in_process_group() or not in_background())
        with preserve_rngs(seeding.for_group("stream", [block])) if is_seeded else nullcontext():
            read = list(islice(items, READ_CHUNK_SIZE))
        if not read and not block and stream.runs_user_code:
            raise DataError("the stream gave no samples. If it is an iterator, it can be read only once.")
        if not read:
            return
        yield from read
        block += 1


class Share:
    """One rank's records in one pass: every world_size-th of some parts that all read, and then parts of its own.

    `rest` is what other ranks have left of this pass, if they have begun it.
    """

    def __init__(self, stream: Stream, seeding: SeedContext, ranks: Ranks, shuffle: bool, rest: Any = None) -> None:
        self.stream, self._seeding, self._ranks = stream, seeding, ranks
        shards: Any = range(stream.shard_count)
        if shuffle:
            shards = seeding.numpy_generator("shards").permutation(shards).tolist()
        parts = list(map(Part, shards)) if rest is None else list(map(Part.from_plain, rest))
        self._shared, self._own = self._divided(parts, is_rest=rest is not None)
        self._index = self._passed = 0
        """The part that is being read, and how many records of the shared parts have gone by."""
        self._last: Streamed | None = None
        self.start = ""
        """A digest of the first records of a user's stream, which all ranks must agree on."""

    def _divided(self, parts: list[Part], is_rest: bool) -> tuple[list[Part], list[Part]]:
        rank, size = self._ranks
        if size == 1:
            return [], parts
        whole = [part for part in parts if part == Part(part.shard)]
        even = len(whole) - len(whole) % size
        own, odd = whole[rank:even:size], [part for part in parts if part != Part(part.shard)] + whole[even:]
        if odd and not (is_rest or self.stream.is_remote):
            return parts, []
        if is_rest and size <= _MAX_SHARING_RANKS:
            return odd, own
        # Each rank takes the same fraction of the odd shards, and so fetches as few of them as it can.
        start, stop = rank * len(odd), (rank + 1) * len(odd)
        for number in range(start // size, -(-stop // size)):
            turn = size, max(start - number * size, 0), min(stop - number * size, size)
            own.append(odd[number]._replace(turns=(*odd[number].turns, turn)))
        return [], own

    @property
    def is_one_short(self) -> bool:
        """Whether another rank has had one more of the shared records. It is known once they are all read."""
        return 0 < self._passed % self._ranks.world_size <= self._ranks.rank

    @property
    def _shared_left(self) -> int:
        return max(len(self._shared) - self._index, 0)

    def _unread(self) -> list[Part]:
        parts = [*self._shared, *self._own][self._index :]
        if self._last is not None:
            seek = self._last.seek
            parts[0] = parts[0]._replace(seek=seek, first=seek.number + 1)
        return parts

    def items(self, only_shared: bool = False) -> Iterator[Streamed]:
        """The records that it has not given yet."""
        (rank, size), parts = self._ranks, self._unread()
        self.stream.set_epoch(self._seeding.epoch)
        for items in read_parts(self.stream, parts[: self._shared_left if only_shared else None], self._seeding):
            if not self._shared_left:
                for self._last in items:
                    yield self._last
            else:
                if self.stream.runs_user_code and not self._passed:
                    first = list(islice(items, READ_CHUNK_SIZE))
                    self.start = plain_digest(exact_parts(as_record(item.raw)) for item in first)
                    items = chain(first, items)
                for self._last in items:
                    self._passed += 1
                    if (self._passed - 1) % size == rank:
                        yield self._last
            self._index, self._last = self._index + 1, None

    def save(self, held: Sequence[Streamed]) -> dict[str, Any]:
        """Plain values for where it stands, and for where the records `held` lie, which it has given."""
        last = [] if self._last is None else [self._last]
        return {"part": self._index, "passed": self._passed, "at_record": bool(last)} | places_of(
            self.stream, [*last, *held]
        )

    def restore(self, saved: dict[str, Any]) -> list[Streamed]:
        """Go to the place that was `saved`, and return the records that were held there."""
        items = read_places(self.stream, saved, self._seeding)
        self._index, self._passed = saved["part"], saved["passed"]
        self._last = items.pop(0) if saved["at_record"] else None
        return items

    @staticmethod
    def rest(shares: Sequence["Share"], held: Sequence[Streamed], has_all_ranks: bool = True) -> list[Any]:
        """What no rank has used, as plain values: all that `shares` have not given, and the records `held`.

        Unless it `has_all_ranks`, the others have finished the pass.
        """
        unused, parts, goal = list(held), [], None
        if has_all_ranks:
            ahead = max(shares, key=lambda share: (share._passed, share._index))
            goal, parts = ahead._passed, ahead._unread()[: ahead._shared_left]
        for share in shares:
            parts += share._unread()[share._shared_left :]
            # It reads on to the foremost rank's place in the shared parts, since the rest of those is common.
            rank, size = share._ranks
            lacking = None if goal is None else len(range(rank, goal, size)) - len(range(rank, share._passed, size))
            unused += islice(share.items(only_shared=True), lacking)
        parts = [*parts_holding(unused), *parts]
        by_shard: dict[int, list[Part]] = {}
        for part in parts:
            by_shard.setdefault(part.shard, []).append(part)
        joined = (
            own[0] if len(own) == 1 else Part(shard, min(part.seek for part in own), any_of=tuple(own))
            for shard, own in by_shard.items()
        )
        return [part.as_plain() for part in joined]


def places_of(stream: Stream, items: Sequence[Streamed]) -> dict[str, Any]:
    """Plain values from which `read_places` gives the `items` again."""
    parts = parts_holding(items)
    shards = [[part.shard, part.seek, stream.version_of(part.shard)] for part in parts]
    return {"numbers": [item.number for item in items], "shards": shards}


def read_places(stream: Stream, saved: dict[str, Any], seeding: SeedContext) -> list[Streamed]:
    wanted: dict[int, set[int]] = {}
    for number in saved["numbers"]:
        wanted.setdefault(number // NUMBERS_PER_FILE, set()).add(number % NUMBERS_PER_FILE)
    parts = [Part(shard, Seek(*seek), only=frozenset(wanted[shard])) for shard, seek, _ in saved["shards"]]
    found = {item.number: item for items in read_parts(stream, parts, seeding) for item in items}
    for shard, _, version in saved["shards"]:
        if stream.version_of(shard) != version or any(shard * NUMBERS_PER_FILE + n not in found for n in wanted[shard]):
            raise DataError(f"the loader cannot resume: {stream.paths[shard]} has changed since its state was saved")
    return [found[number] for number in saved["numbers"]]
