"""One pass over part of a dataset: its counts and lengths, and which samples to show."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np

from mmproc.core.stats import Stats
from mmproc.datasets.dataset import DatasetView
from mmproc.datasets.loading import BatchAssembler, DatasetPass, ShowProgress, TaskResult, workers_for
from mmproc.datasets.sampling import Task, tasks_in_order
from .measuring import Measurer, Measures

MAX_EXAMPLES = 4


@dataclass
class Survey:
    size: int | None
    """Of the whole dataset. None for a stream whose end was not reached."""
    is_stream: bool
    stats: Stats = field(default_factory=Stats)
    measures: Measures = field(default_factory=Measures)
    spread: list[Any] = field(default_factory=list)
    """Samples from all over the dataset, or over what was read of a stream."""
    left_out: dict[str, Any] = field(default_factory=dict)
    """A sample for each of the first reasons for which any was left out."""
    first_tasks: Iterable[Task] = ()
    """Where to look for the first batch of an unshuffled loader."""


def run_survey(
    view: DatasetView, samples: int, limit: int, batch_size: int, workers: int, progress: ShowProgress
) -> Survey:
    is_stream = view.stream is not None
    survey = Survey(None if is_stream else len(view), is_stream)
    if survey.size is None:
        tasks, total = _first_of_stream(view, limit, batch_size), None
    else:
        chosen, seeding = spread_at_random(survey.size, limit), view.seeding()
        tasks = (Task(chosen[start : start + batch_size], seeding) for start in range(0, len(chosen), batch_size))
        total = -(-len(chosen) // batch_size)
    pending: deque[Task] = deque()
    thinned = _Thinned(samples)
    whole, job = DatasetPass(view, lenient=True), Measurer(view, BatchAssembler.of(view))
    survey.stats = whole.stats
    for result in progress(whole.run(job, _noted(tasks, pending), workers_for(view, workers)), total):
        task = pending.popleft()
        _find_examples(view, task, result, survey.left_out)
        if result.stats.kept and not survey.first_tasks:
            survey.first_tasks = [task]
        survey.measures.add(result.value)
        thinned.extend(task.samples if is_stream else ())
    if survey.size is None:
        survey.spread = [thinned.items[place] for place in evenly(len(thinned.items), samples)]
        survey.size = survey.stats.read if survey.stats.read < limit else None
    else:
        survey.spread = evenly(survey.size, samples)
        if survey.stats.kept:  # Behind a long run of dropped records, the survey's own first batch has to do.
            survey.first_tasks = chain(islice(tasks_in_order(view, batch_size), 20), survey.first_tasks)
    return survey


def evenly(size: int, count: int) -> list[int]:
    return [int(place) for place in np.linspace(0, size - 1, min(count, size)).round()]


def spread_at_random(size: int, count: int) -> list[int]:
    """One from each of `count` equal stretches. Fixed steps could fall in with a pattern in the file."""
    count = min(count, size)
    bounds = np.array([size * step // max(count, 1) for step in range(count + 1)])
    chosen: list[int] = np.random.default_rng(0).integers(bounds[:-1], bounds[1:]).tolist()
    return chosen


def _first_of_stream(view: DatasetView, limit: int, batch_size: int) -> Iterator[Task]:
    for task in tasks_in_order(view, batch_size):
        yield task._replace(samples=task.samples[:limit])
        if (limit := limit - len(task.samples)) <= 0:
            return


def _noted(tasks: Iterator[Task], pending: deque[Task]) -> Iterator[Task]:
    for task in tasks:
        pending.append(task)
        yield task


def _reasons(stats: Stats) -> set[str]:
    return {*(f"dropped by {name}" for name in stats.dropped if name != "on_error"), *stats.skipped}


def _find_examples(view: DatasetView, task: Task, result: TaskResult, examples: dict[str, Any]) -> None:
    """A batch's counts do not say which sample went for which reason, so those that are missing run again."""
    wanted = _reasons(result.stats) - examples.keys()
    for sample, is_kept in zip(task.samples, result.value.kept, strict=True):
        if wanted and len(examples) < MAX_EXAMPLES and not is_kept:
            for reason in _reasons(Measurer(view, None)(Task([sample], task.seeding)).stats) & wanted:
                examples[reason] = sample
                wanted.remove(reason)


class _Thinned:
    """Evenly spaced items of a stream of unknown length, in bounded memory."""

    def __init__(self, count: int) -> None:
        self.items: list[Any] = []
        self._most, self._step, self._seen = 4 * count, 1, 0

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            if self._seen % self._step == 0:
                self.items.append(item)
            self._seen += 1
            if len(self.items) > self._most:
                self.items, self._step = self.items[::2], self._step * 2
