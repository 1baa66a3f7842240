"""One rank's records of a Mix that has a stream in it. It offers what a Share does."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmproc.core.errors import DataError
from mmproc.core.rng import SeedContext
from mmproc.datasets.dataset import DatasetView, Drawn, round_seeding
from mmproc.datasets.sources.records import START, Seek, Stream, Streamed
from .ranks import Ranks
from .shares import Share, places_of, read_places


class _Indices(Stream):
    """The indices of a dataset in one `order`."""

    def __init__(self, order: np.ndarray) -> None:
        self._order = order

    def scan(self, shard: int, seek: Seek = START) -> Iterator[Streamed]:
        for number in range(seek.number, len(self._order)):
            yield Streamed(number, f"sample {self._order[number]}", int(self._order[number]))


class _Source:
    """Reads a dataset round after round. It is one record ahead, so that it knows the last of a round."""

    def __init__(
        self, view: DatasetView, part: int, seeding: SeedContext, ranks: Ranks, shuffle: bool, rest: Any
    ) -> None:
        self._view, self._part, self._seeding, self._ranks, self._shuffle = view, part, seeding, ranks, shuffle
        self._rest, self.count = rest or {"round": 0, "parts": None}, 0
        self.start_round(self._rest["round"])

    def stream_in(self, number: int) -> tuple[Stream, SeedContext]:
        """The stream and the seeds of the round with this `number`."""
        seeding = round_seeding(self._seeding, self._part, number)
        if self._view.stream is not None:
            return self._view.stream, seeding
        order = np.arange(len(self._view))
        return _Indices(seeding.numpy_generator("order").permutation(order) if self._shuffle else order), seeding

    def start_round(self, number: int, is_whole: bool = False) -> None:
        """With `is_whole`, it reads all the records, and not just this rank's."""
        rest = self._rest["parts"] if number == self._rest["round"] else None
        self.round, self.is_whole = number, is_whole
        stream, seeding = self.stream_in(number)
        ranks = Ranks(0, 1) if is_whole or stream.is_split else self._ranks
        self.share = Share(stream, seeding, ranks, self._shuffle, rest)
        self._items, self.ahead = self.share.items(), list[Streamed]()

    def has_more(self) -> bool:
        """Whether this round has another record."""
        if not self.ahead and (item := next(self._items, None)) is not None:
            self.ahead.append(item)
        return bool(self.ahead)

    @property
    def is_read_through(self) -> bool:
        return self.round > 0 or not self.has_more()

    def draw(self) -> Streamed:
        # A dataset with fewer records than there are ranks leaves some of them no share.
        for is_whole in (self.is_whole, True):
            if not self.has_more():
                self.start_round(self.round + 1, is_whole)
        if not self.has_more():
            raise DataError(f"part {self._part} of the Mix has no samples. Give it the weight 0.")
        self.count += 1
        return self.ahead.pop()


class MixedShare:
    """Always draws from the dataset that is furthest behind its weight, so the proportions hold in any stretch."""

    is_one_short, start = False, ""

    def __init__(self, view: DatasetView, seeding: SeedContext, ranks: Ranks, shuffle: bool, rest: Any = None) -> None:
        weights, self._ranks, self._until = view.weights or [], ranks, view.dataset.until
        self._weights = {part: weight / sum(weights) for part, weight in enumerate(weights) if weight}
        rests = dict(rest or ())
        self._sources = {k: _Source(view.children[k], k, seeding, ranks, shuffle, rests.get(k)) for k in self._weights}

    def items(self) -> Iterator[Streamed]:
        sources, (rank, size) = self._sources, self._ranks
        total = sum(source.count for source in sources.values())
        while self._until == "first" or not all(source.is_read_through for source in sources.values()):
            usable = [part for part in sources if self._until != "once" or sources[part].has_more()]
            part = max(usable, key=lambda each: self._weights[each] * (total + 1) - sources[each].count)
            if self._until == "first" and not sources[part].has_more():
                return
            item = sources[part].draw()
            yield Streamed(total * size + rank, item.where, Drawn(part, sources[part].round, item))
            total += 1

    def save(self, held: Sequence[Streamed]) -> dict[str, Any]:
        by_round: dict[tuple[int, int], list[Streamed]] = {}
        for part, number, item in (each.raw for each in held):
            by_round.setdefault((part, number), []).append(item)
        return {
            "sources": [
                [each.round, each.is_whole, each.count, each.share.save(each.ahead)] for each in self._sources.values()
            ],
            "held": [[each.number, *each.raw[:2]] for each in held],
            "places": [[*key, places_of(self._sources[key[0]].share.stream, own)] for key, own in by_round.items()],
        }

    def restore(self, saved: dict[str, Any]) -> list[Streamed]:
        for source, (number, is_whole, count, share) in zip(self._sources.values(), saved["sources"], strict=True):
            source.start_round(number, is_whole)
            source.count, source.ahead = count, source.share.restore(share)
        found = {}
        for part, number, places in saved["places"]:
            stream, seeding = self._sources[part].stream_in(number)
            found[part, number] = iter(read_places(stream, places, seeding))
        items = ((outer, part, number, next(found[part, number])) for outer, part, number in saved["held"])
        return [Streamed(outer, item.where, Drawn(part, number, item)) for outer, part, number, item in items]

    @staticmethod
    def rest(shares: Sequence["MixedShare"], held: Sequence[Streamed], has_all_ranks: bool = True) -> list[Any]:
        """Each dataset goes on with the earliest round of which any rank has records left."""
        rests = []
        for part in shares[0]._sources:
            sources, drawn = (
                [share._sources[part] for share in shares],
                [each.raw for each in held if each.raw.part == part],
            )
            number = min([*(source.round for source in sources), *(each.round for each in drawn)])
            unused = [each.item for each in drawn if each.round == number]
            unused += [item for source in sources if source.round == number for item in source.ahead]
            in_round = [source.share for source in sources if source.round == number]
            parts = Share.rest(in_round, unused, has_all_ranks and len(in_round) == len(sources))
            rests.append([part, {"round": number, "parts": parts}])
        return rests
