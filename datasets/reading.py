"""The built-in way to make samples: read records, choose their fields, and run the pipeline."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from ..core.chunk import Chunk
from ..core.errors import DataError, raise_with_context
from ..core.randomness import Draws, borrowed_globals, seed_globals
from ..core.stats import Stats
from .fields import Fields
from .sources.objects import SequenceRecords, as_record
from .sources.records import Record, Records, Stream, Streamed

REPEAT = 1 << 40
"""A sample that comes up twice in an epoch is asked for as index + REPEAT, so that it gets other draws."""


def read_indexed(records: Records, fields: Fields, indices: list[int], draws: Draws, stats: Stats) -> Chunk:
    def read(wanted: Sequence[int]) -> list[Record]:
        if not records.runs_user_code:
            return records.read([index % REPEAT for index in wanted] if max(wanted) >= REPEAT else wanted)
        found = []
        with borrowed_globals():
            for index, seed in zip(wanted, draws.for_samples("source", wanted), strict=True):
                seed_globals(seed)
                found += records.read([index % REPEAT])
        return found

    return _fill(Chunk(indices, {}, set(), draws, stats, partial(describe_record, records, fields)), read, fields)


def read_streamed(stream: Stream, fields: Fields, items: list[Streamed], draws: Draws, stats: Stats) -> Chunk:
    by_number = {item.number: item for item in items}

    def read(wanted: Sequence[int]) -> list[Record]:
        return [as_record(stream.parse(by_number[number])) for number in wanted]

    return _fill(Chunk(list(by_number), {}, set(), draws, stats, lambda number: by_number[number].where), read, fields)


def describe_record(records: Records, fields: Fields, index: int) -> str:
    """The sample's number, the file and line of its record, and its image files."""
    index %= REPEAT
    places = [] if isinstance(records, SequenceRecords) else [records.where(index)]
    if not records.runs_user_code:
        with suppress(DataError):
            places += fields.image_files(records[index])
    return f"sample {index} ({'; '.join(places)})" if places else f"sample {index}"


def _fill(chunk: Chunk, read: Callable[[Sequence[int]], list[Any]], fields: Fields) -> Chunk:
    began = perf_counter()
    try:
        chunk.columns, chunk.patchy = fields.columns(read(chunk.indices))
    except Exception:
        for index in chunk.indices:  # to find the record that is at fault
            try:
                fields.columns(read([index]))
            except Exception as error:
                raise_with_context(error, chunk.describe(index))
        raise
    chunk.stats.seconds["reading records"] += perf_counter() - began
    return chunk
