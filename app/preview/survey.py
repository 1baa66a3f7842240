"""One pass over part of a dataset: its counts and lengths, and which samples to show."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np

from mmproc.core.stats import Stats
from mmproc.datasets.checking import run_tasks
from mmproc.datasets.loading.batching import Loaded, ShowProgress
from mmproc.datasets.loading.fetching import draws_of, stream_of
from mmproc.datasets.loading.schedule import Task
from mmproc.datasets.loading.shares import tasks_in_order

from .measuring import Measurer, Measures

MOST_EXAMPLES = 4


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


def run_survey(dataset: Any, samples: int, limit: int, batch_size: int, workers: int, progress: ShowProgress) -> Survey:
    is_stream = stream_of(dataset) is not None
    survey = Survey(None if is_stream else len(dataset), is_stream)
    if survey.size is None:
        tasks, total = _first_of_stream(dataset, limit, batch_size), None
    else:
        chosen, draws = spread_at_random(survey.size, limit), draws_of(dataset)
        tasks = (Task(chosen[start : start + batch_size], draws) for start in range(0, len(chosen), batch_size))
        total = -(-len(chosen) // batch_size)
    pending: deque[Task] = deque()
    thinned = _Thinned(samples)
    for loaded in progress(run_tasks(dataset, Measurer, _noted(tasks, pending), workers), total):
        task = pending.popleft()
        _find_examples(dataset, task, loaded, survey.left_out)
        if loaded.stats.kept and not survey.first_tasks:
            survey.first_tasks = [task]
        survey.stats += loaded.stats
        survey.measures.add(loaded.batch)
        thinned.extend(task.samples if is_stream else ())
    if survey.size is None:
        survey.spread = [thinned.items[place] for place in evenly(len(thinned.items), samples)]
        survey.size = survey.stats.read if survey.stats.read < limit else None
    else:
        survey.spread = evenly(survey.size, samples)
        if survey.stats.kept:  # Behind a long run of dropped records, the survey's own first batch has to do.
            survey.first_tasks = chain(islice(tasks_in_order(dataset, batch_size), 20), survey.first_tasks)
    return survey


def evenly(size: int, count: int) -> list[int]:
    return [int(place) for place in np.linspace(0, size - 1, min(count, size)).round()]


def spread_at_random(size: int, count: int) -> list[int]:
    """One from each of `count` equal stretches. Fixed steps could fall in with a pattern in the file."""
    count = min(count, size)
    bounds = np.array([size * step // max(count, 1) for step in range(count + 1)])
    chosen: list[int] = np.random.default_rng(0).integers(bounds[:-1], bounds[1:]).tolist()
    return chosen


def _first_of_stream(dataset: Any, limit: int, batch_size: int) -> Iterator[Task]:
    for task in tasks_in_order(dataset, batch_size):
        yield task._replace(samples=task.samples[:limit])
        if (limit := limit - len(task.samples)) <= 0:
            return


def _noted(tasks: Iterator[Task], pending: deque[Task]) -> Iterator[Task]:
    for task in tasks:
        pending.append(task)
        yield task


def _reasons(stats: Stats) -> set[str]:
    return {*(f"dropped by {name}" for name in stats.dropped if name != "on_error"), *stats.skipped}


def _find_examples(dataset: Any, task: Task, loaded: Loaded, examples: dict[str, Any]) -> None:
    """A batch's counts do not say which sample went for which reason, so those that are missing run again."""
    wanted = _reasons(loaded.stats) - examples.keys()
    for sample, is_kept in zip(task.samples, loaded.batch.kept, strict=True):
        if wanted and len(examples) < MOST_EXAMPLES and not is_kept:
            for reason in _reasons(Measurer(dataset, None)(Task([sample], task.draws)).stats) & wanted:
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
