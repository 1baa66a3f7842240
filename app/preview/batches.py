"""The first batch: its shapes, and what each batch processor does to its first rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from mmproc.core.chunk import Chunk
from mmproc.core.errors import DataError
from mmproc.core.processor import BaseProcessor
from mmproc.core.stage import Stage
from mmproc.core.stats import Stats
from mmproc.core.structured import Padded, uncollate
from mmproc.core.structured.field import Field
from mmproc.core.structured.tree import parts_of
from mmproc.datasets.loading.batching import Finisher
from mmproc.datasets.loading.fetching import fetch
from mmproc.datasets.loading.schedule import Task
from mmproc.datasets.sources.records import Streamed

from .looking import MOST_FIELDS, Memory, Onlooker
from .meanings import Meanings
from .samples import Seen, Step, merged, watch
from .text import counted, failure_text
from .tracing import number_of, stages_of, trace
from .views import shape_of

ROWS = 4


@dataclass
class BatchStory:
    size: int = 0
    start: str = ""
    shapes: list[tuple[str, str]] = field(default_factory=list)
    more_shapes: int = 0
    steps: list[Step] = field(default_factory=list)
    fault: str = ""


def first_batch(dataset: Any, tasks: Iterable[Task]) -> BatchStory:
    """That of the first task which keeps a sample."""
    story = BatchStory()
    try:
        for task in tasks:
            if (chunk := fetch(dataset, task.samples, task.draws, Stats())).indices:
                story.size, story.start = len(chunk), chunk.describe(chunk.indices[0])
                shapes = list(_shapes("", _finished(dataset, task, chunk, story)))
                story.shapes, story.more_shapes = shapes[:MOST_FIELDS], len(shapes[MOST_FIELDS:])
                break
    except Exception as error:
        story.fault = failure_text(error)
    return story


def _finished(dataset: Any, task: Task, chunk: Chunk, story: BatchStory) -> Any:
    """The batch. On the way, the story gains a step for each batch processor."""
    finisher = Finisher(dataset, [], cut_padding=False)
    if not finisher.stages:
        return finisher(chunk)
    first = next(sample for sample in task.samples if number_of(sample) == chunk.indices[0])
    follower = _Follower(_meanings_of(dataset, first), story)
    finisher.stages = [part for stage in finisher.stages for part in (follower.before(stage), stage)]
    follower.look(batch := finisher(chunk))
    return batch


def _meanings_of(dataset: Any, sample: int | Streamed) -> Meanings:
    onlooker = Onlooker(stages_of(dataset), memory := Memory())
    list(watch(trace(dataset, sample, 0), onlooker, memory))
    return onlooker.meanings


def _shapes(path: str, value: Any) -> Iterable[tuple[str, str]]:
    if isinstance(value, torch.Tensor):
        yield path, shape_of(value)
    elif isinstance(value, Field):
        values = getattr(value, "values", None)
        yield path, type(value).__name__ + (f" of {shape_of(values)}" if isinstance(values, torch.Tensor) else "")
    elif isinstance(value, list):
        yield path, f"a list of {counted(len(value), 'entry', 'entries')}"
    elif (parts := parts_of(value)) is None:
        yield path, type(value).__name__
    else:
        for key, part in parts.items():
            yield from _shapes(f"{path}.{key}" if path else str(key), part)


class _Follower:
    """Looks at the batch between its processors."""

    def __init__(self, meanings: Meanings, story: BatchStory) -> None:
        self._meanings, self._story = meanings, story
        self._onlookers = [Onlooker([], Memory()) for _ in range(min(ROWS, story.size))]
        self._last: Stage | None = None

    def before(self, stage: Stage) -> Stage:
        def look(batch: Any) -> None:
            self.look(batch)
            self._last = stage

        return Stage(stage.name, _Look(look))

    def look(self, batch: Any) -> None:
        stage = self._last
        draws = {}
        for number, (onlooker, row) in enumerate(zip(self._onlookers, _first_rows(batch), strict=False)):
            changed = onlooker.at_stage(stage, row) if stage else onlooker.at_batch_row(row, self._meanings)
            draws[number] = Seen(changed, onlooker.views(changed), {}, None)
        if stage is not None:
            kind = type(stage.processor).__name__ + ("" if draws else f", which gives a {type(batch).__name__}")
            self._story.steps.append(merged(stage.name, kind, draws, len(draws), "row"))


def _first_rows(batch: Any) -> list[dict[str, Any]]:
    """None of a batch without named fields. A field that has no rows is repeated whole."""
    if not isinstance(batch, dict):
        return []
    rows: list[dict[str, Any]] = [{} for _ in range(ROWS)]
    for key, value in batch.items():
        try:
            parts = [example[key] for example in islice(uncollate({key: value}), ROWS)]
        except DataError:
            parts = [value] * ROWS
        for row, part in zip(rows, parts, strict=False):
            row[key] = part.values if isinstance(part, Padded) else part
    return rows


class _Look(BaseProcessor):
    deterministic = True

    def __init__(self, look: Callable[[Any], None]) -> None:
        self._look = look

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        self._look(item)
        return {}
