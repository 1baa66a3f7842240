"""One sample through a dataset, a stage at a time, with the seeds that `dataset[i]` has."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mmproc.core.chunk import Chunk
from mmproc.core.pipeline import Observer, Stage, look_at_inputs
from mmproc.core.processor import token_marker
from mmproc.core.stats import MarkedTokens
from mmproc.core.structured.tree import is_record, record_parts
from mmproc.datasets.dataset import WHOLE, LeafView
from mmproc.datasets.sources.objects import as_record
from mmproc.datasets.sources.records import Streamed
from .text import failure_text

RECORD, OWN_CODE, LOADING = "record", "own code", "loading"


class Snapshot(NamedTuple):
    """A sample after one step. The next step may change its values in place."""

    step: Stage | str
    row: Mapping[str, Any] | None
    """None if the step dropped the sample or failed."""
    fault: str = ""
    marks: Sequence[MarkedTokens] = ()


def can_vary(view: LeafView) -> bool:
    """Whether another epoch may give another sample."""
    return view.source is None or view.source.runs_user_code or not all(stage.deterministic for stage in view.stages)


def trace(view: LeafView, sample: int | Streamed, epoch: int, show: Callable[[Snapshot], Any]) -> None:
    """Call `show` after each step. `sample` is an index, or an item of a stream."""
    tracer = _Tracer(show)
    try:
        if view.source is None:
            with suppress(Exception):  # A user's dataset class may have no records that match its samples.
                if len(view.dataset.records) == len(view):
                    show(Snapshot(RECORD, view.dataset.raw_sample(sample)))
            tracer.step = OWN_CODE
        chunk = view.load([sample], view.seeding(epoch), tracer)
        if tracer.step == OWN_CODE or (tracer.step == LOADING and not chunk.indices):
            show(_snapshot(tracer.step, chunk))
    except Exception as error:
        show(Snapshot(tracer.step, None, failure_text(error)))


class _Tracer(Observer):
    def __init__(self, show: Callable[[Snapshot], Any]) -> None:
        self._show = show
        self.step: Stage | str = RECORD

    def start(self, chunk: Chunk) -> None:
        self._show(_snapshot(RECORD, chunk))

    def before(self, stage: Stage, chunk: Chunk) -> Stage:
        self.step, marks = stage, list[MarkedTokens]()
        if mark := token_marker(stage.processor):
            look_at_inputs(stage, chunk, lambda item: marks.extend(mark(item)))
        # The lists are copied, since the stage may go on to change them.
        self._marks = [marked._replace(tokens=list(marked.tokens)) for marked in marks]
        return stage

    def after(self, stage: Stage, chunk: Chunk) -> None:
        self._show(_snapshot(stage, chunk)._replace(marks=self._marks))

    def finish(self, chunk: Chunk) -> Chunk:
        self.step = LOADING if chunk.indices else self.step
        return chunk.resolved()


def _snapshot(step: Stage | str, chunk: Chunk) -> Snapshot:
    if not chunk.indices:
        return Snapshot(step, None, " ".join(chunk.stats.faults))
    [row] = chunk.rows()
    if list(row) == [WHOLE]:
        return Snapshot(step, record_parts(row[WHOLE]) if is_record(row[WHOLE]) else as_record(row[WHOLE]))
    return Snapshot(step, row)
