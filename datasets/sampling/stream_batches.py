"""Shuffling and batching one rank's records of a stream, in a way that can be saved and taken up again."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from mmproc.datasets.sources.records import Streamed
from .grouping import Grouping
from .mixing import MixedShare
from .shares import READ_CHUNK_SIZE, Share

_RECORDS_PER_CHECKPOINT = 1024
Measure = Callable[[list[Streamed]], np.ndarray]


class StreamBatches:
    """The batches of one pass. From a `checkpoint`, it reads again only the records that it held there.

    `measure` gives the lengths of records. With `evens_out`, a rank that is one record short splits its last batch if
    it would otherwise be a step short.
    """

    def __init__(
        self,
        share: Share | MixedShare,
        grouping: Grouping,
        buffer_size: int,
        rng: np.random.Generator,
        measure: Measure,
        evens_out: bool = False,
    ) -> None:
        self.share, self._grouping, self._buffer_size, self._rng, self._measure = (
            share,
            grouping,
            buffer_size,
            rng,
            measure,
        )
        self._evens_out = evens_out and not grouping.drop_last
        self._buffer: list[Streamed] = []
        self._shuffled: deque[Streamed] = deque()
        self._waiting: dict[int, Streamed] = {}
        self.done = 0
        """The batches that it has given."""
        self.checkpoint: tuple[int, str] | None = None
        """The latest place that was saved: the batches that were done there, and JSON."""

    @property
    def held(self) -> list[Streamed]:
        """The records that it has read, and that are in no batch yet."""
        return [*self._buffer, *self._shuffled, *self._waiting.values()]

    def _save(self) -> None:
        sizes = len(self._buffer), len(self._shuffled)
        saved = {"share": self.share.save(self.held), "sizes": sizes, "rng": self._rng.bit_generator.state}
        self.checkpoint = self.done, json.dumps(saved, separators=(",", ":"))

    def restore(self, checkpoint: tuple[int, str]) -> None:
        """Go on from `checkpoint`, which another run of this pass has made."""
        self.checkpoint, self.done, saved = checkpoint, checkpoint[0], json.loads(checkpoint[1])
        held = iter(self.share.restore(saved["share"]))
        self._buffer, self._shuffled = list(islice(held, saved["sizes"][0])), deque(islice(held, saved["sizes"][1]))
        self._waiting, self._rng.bit_generator.state = dict(enumerate(held)), saved["rng"]

    def batches(self, saves: bool) -> Iterator[list[Streamed]]:
        """With `saves`, it makes a checkpoint now and then."""
        items = self._in_random_order(self.share.items()) if self._grouping.shuffle else self.share.items()
        return self._bucketed(items, saves) if self._grouping.bucket_by else self._in_turn(items, saves)

    def _in_random_order(self, items: Iterator[Streamed]) -> Iterator[Streamed]:
        buffer, ready, size = self._buffer, self._shuffled, self._buffer_size
        buffer += islice(items, size - len(buffer))
        while True:
            while ready:
                yield ready.popleft()
            if fresh := list(islice(items, READ_CHUNK_SIZE)):
                for item, place in zip(fresh, self._rng.integers(size, size=len(fresh)).tolist(), strict=True):
                    ready.append(buffer[place])
                    buffer[place] = item
            elif buffer:
                ready.extend(buffer[place] for place in self._rng.permutation(len(buffer)))
                buffer.clear()
            else:
                return

    def _in_turn(self, items: Iterator[Streamed], saves: bool) -> Iterator[list[Streamed]]:
        size = self._grouping.batch_size or 1
        every = -(-max(_RECORDS_PER_CHECKPOINT, 2 * self._buffer_size * self._grouping.shuffle) // size)
        while True:
            if saves and self.done and not self.done % every:
                self._save()
            pool = [*self._waiting.values(), *islice(items, size + self._evens_out - len(self._waiting))]
            if not pool or (len(pool) < size and self._grouping.drop_last):
                self._waiting = {}
                return
            taken = (size + 1) // 2 if self._evens_out and len(pool) == size and self.share.is_one_short else size
            self._waiting, self.done = dict(enumerate(pool[taken:])), self.done + 1
            yield pool[:taken]

    def _bucketed(self, items: Iterator[Streamed], saves: bool) -> Iterator[list[Streamed]]:
        """Buckets within one buffer at a time. What does not fill a batch waits for the next buffer."""
        grouping = self._grouping
        lengths = self._measure(list(self._waiting.values())) if self._waiting else np.empty(0, np.int32)
        while True:
            if saves and self.done:
                self._save()
            if fresh := list(islice(items, self._buffer_size)):
                lengths = np.append(lengths, self._measure(fresh))
            pool = [*self._waiting.values(), *fresh]
            self._waiting = dict(enumerate(pool))
            grouping.check_lengths(lengths, lambda position: pool[position].where)  # noqa: B023
            rule = replace(grouping, drop_last=not grouping.pack) if fresh else grouping
            batches = rule.batches(np.arange(len(pool)), lengths, self._rng)
            for batch in batches.pick(slice(-1)) if fresh and grouping.pack else batches:
                self.done += 1
                yield list(map(self._waiting.pop, batch))
            if not fresh:
                self._waiting = {}
                return
            lengths = lengths[list(self._waiting)]
