"""One pass over a dataset, for the tools."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from mmproc.core.rng import SeedContext
from mmproc.core.stats import Stats
from mmproc.datasets.dataset import DatasetView, nothing_left, report_faults
from mmproc.datasets.sampling import Task
from .assembly import BatchAssembler, BatchMaker, Job, TaskResult
from .workers import Workers, choose_workers

ShowProgress = Callable[[Iterable[TaskResult], int | None], Iterable[TaskResult]]
"""Passes results on. It also gets their number, if that is known."""


class DatasetPass:
    """Runs a job on each task and adds up the counts. Unless it is `lenient`, it logs and limits skipped samples."""

    def __init__(self, view: DatasetView, lenient: bool = False) -> None:
        self._view, self._lenient = view, lenient
        self.stats = Stats()

    def run(self, job: Job, tasks: Iterable[Task], workers: Workers) -> Iterator[TaskResult]:
        """The result of each task, in order. The workers are stopped at the end."""
        try:
            for result in workers.run(job, iter(tasks)):
                self.count(result.stats)
                yield result
        finally:
            workers.close()

    def count(self, stats: Stats) -> None:
        self.stats += stats
        if stats.faults and not self._lenient:
            report_faults(stats.faults, self.stats.skipped.total(), self._view.max_faults)

    def require_samples(self) -> None:
        if not self.stats.kept:
            raise nothing_left(self.stats)


def workers_for(view: DatasetView, count: int) -> Workers:
    """Workers of the kind that a loader would use."""
    job = BatchMaker(view, BatchAssembler.of(view))
    return choose_workers(job.thread_hazard(), count).start(job.needs_seeding)


def processes(count: int) -> Workers:
    """Worker processes, for jobs that hold the GIL and return little."""
    return choose_workers(None, count, "processes", prefetch=2).start()


def map_in_processes(count: int, context: Any, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Like `map`, on `count` processes."""
    tasks = (Task(item, SeedContext()) for item in items)
    workers = choose_workers(None, count, "processes", context=context).start()
    return (result.value for result in workers.run(partial(_apply, function), tasks))


def _apply(function: Callable[[Any], Any], task: Task) -> TaskResult:
    return TaskResult(function(task.samples), Stats())
