"""One sample through a dataset, a stage at a time, with the draws that `dataset[i]` makes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mmproc.core.chunk import Chunk
from mmproc.core.pipeline import Pipeline
from mmproc.core.stage import Stage
from mmproc.core.stats import MarkedTokens, Stats
from mmproc.core.structured.tree import is_record, record_parts
from mmproc.datasets.checking import token_marker, watching
from mmproc.datasets.loading.fetching import WHOLE, draws_of, fetch, is_built_in_reader
from mmproc.datasets.members import members_of
from mmproc.datasets.sources.objects import as_record
from mmproc.datasets.sources.records import Streamed

from .text import failure_text

RECORD, OWN_CODE, LOADING = "record", "own code", "loading"


class Moment(NamedTuple):
    """A sample after one step. The next step may change its values in place."""

    step: Stage | str
    row: Mapping[str, Any] | None
    """None if it went no further."""
    fault: str = ""
    marks: Sequence[MarkedTokens] = ()


def stages_of(dataset: Any) -> list[Stage]:
    """Those that run, or for a dataset that calls its members itself, those that may."""
    if is_built_in_reader(dataset):
        return list(dataset.pipeline.stages)
    members = members_of(dataset)
    return members.stages(dataset) if members else []


def number_of(sample: int | Streamed) -> int:
    """What a chunk's `indices` have for it."""
    return sample.number if isinstance(sample, Streamed) else sample


def can_vary(dataset: Any) -> bool:
    """Whether another epoch may give another sample."""
    if not is_built_in_reader(dataset):
        return True
    return dataset.records.runs_user_code or not all(stage.deterministic for stage in dataset.pipeline.stages)


def trace(dataset: Any, sample: int | Streamed, epoch: int) -> Iterator[Moment]:
    """`sample` is an index, or an item of a stream."""
    draws, stats = draws_of(dataset, epoch), Stats()
    step: Stage | str = RECORD
    try:
        if not is_built_in_reader(dataset):
            yield from _own_record(dataset, sample)
            step = OWN_CODE
            yield _moment(step, fetch(dataset, [sample], draws, stats))
            return
        chunk = dataset.reader.read([sample], draws, stats)
        yield _moment(step, chunk)
        for step in dataset.pipeline.stages:
            if not chunk.indices:
                return
            marks = _marks(step, chunk)
            chunk = Pipeline([step]).run(chunk)
            yield _moment(step, chunk)._replace(marks=marks)
        step = LOADING  # of the files that no stage has read
        if chunk.indices and not (chunk := chunk.resolved()).indices:
            yield _moment(step, chunk)
    except Exception as error:
        yield Moment(step, None, failure_text(error))


def _own_record(dataset: Any, sample: int | Streamed) -> list[Moment]:
    """A class that reads for itself may have no records, or other samples than those."""
    with suppress(Exception):
        if len(dataset.records) == len(dataset):
            return [Moment(RECORD, dataset.raw_sample(sample))]
    return []


def _moment(step: Stage | str, chunk: Chunk) -> Moment:
    if not chunk.indices:
        return Moment(step, None, " ".join(chunk.stats.faults))
    [row] = chunk.rows()
    if list(row) == [WHOLE]:
        return Moment(step, record_parts(row[WHOLE]) if is_record(row[WHOLE]) else as_record(row[WHOLE]))
    return Moment(step, row)


def _marks(stage: Stage, chunk: Chunk) -> list[MarkedTokens]:
    marks: list[MarkedTokens] = []
    if mark := token_marker(stage.processor):
        watching(stage, lambda item: marks.extend(mark(item))).results(chunk)
    # Copies, since the stage may go on to change the lists.
    return [marked._replace(tokens=list(marked.tokens)) for marked in marks]
