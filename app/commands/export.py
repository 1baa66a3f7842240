"""`mmproc run --out` and `mmproc run --ray`: a pass that is shared out in large parts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from mmproc import Stats
from mmproc.core.iteration import groups_of
from mmproc.datasets.exports.writing import Export, StartWorkers, start_processes
from mmproc.datasets.loading.batching import BatchMaker, Finisher, Loaded
from mmproc.datasets.loading.fetching import draws_of
from mmproc.datasets.loading.schedule import Task
from mmproc.datasets.loading.shares import parts_in, shares_of
from mmproc.datasets.reading import most_faults, nothing_left, report_faults

from .run import describe_fields, print_pass
from .terminal import with_progress

_BATCHES_IN_A_PART = 8


@contextmanager
def workers_for(on_ray: bool, count: int | None) -> Iterator[tuple[StartWorkers, int]]:
    """How to start them, and how many: by default 2, or one for each core of the Ray cluster."""
    if not on_ray:
        yield start_processes, 2 if count is None else count
        return
    from mmproc.frameworks.ray import RayWorkers, connected, cores, ray

    with connected(logging_level=logging.WARNING):
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield RayWorkers, count or cores()


def write_export(dataset: Any, out: Path, on_ray: bool, workers: int | None, **options: Any) -> None:
    began = perf_counter()
    with workers_for(on_ray, workers) as (start, count):
        export = Export(dataset, out, **options)
        tasks = export.tasks(count)
        for _ in with_progress(export.run(tasks, count, start), "parts", len(tasks)):
            pass
    megabytes = sum(export.shards.values()) / 1e6
    earlier = f", {export.reused:,} from an earlier run" if export.reused else ""
    print(f"Samples: {export.stats}")
    print(f"Shards:  {len(export.shards):,} in {out}{earlier} ({megabytes:,.1f} MB, {perf_counter() - began:.2f} s)")
    print(f"To read them, set `annotations: {export.folder}` in a dataset's config.")


def run_on_ray(dataset: Any, workers: int | None, batch_size: int, epoch: int) -> None:
    began, stats, fields = perf_counter(), Stats(), None
    job = _Pass(dataset, BatchMaker(dataset, Finisher(dataset, [], cut_padding=False)), batch_size)
    with workers_for(True, workers) as (start, count):
        draws = draws_of(dataset, epoch)
        tasks = [Task([share], draws) for share in shares_of(dataset, batch_size * _BATCHES_IN_A_PART, count)]
        for loaded in with_progress(start(job, min(count, len(tasks))).run(iter(tasks)), "parts", len(tasks)):
            stats += loaded.stats
            fields = fields or loaded.batch
            report_faults(loaded.stats.faults, stats.skipped.total(), most_faults([dataset]))
    if not stats.kept:
        raise nothing_left(stats)
    print_pass(fields or [], f"up to {count} on Ray", stats, perf_counter() - began)


@dataclass
class _Pass:
    """Makes a share's batches, and returns only what the first one looks like."""

    dataset: Any
    make_batch: BatchMaker
    batch_size: int

    def __call__(self, task: Task) -> Loaded:
        total, fields = Stats(), None
        for _, samples in parts_in(task.samples[0], self.dataset, self.batch_size * _BATCHES_IN_A_PART, task.draws):
            for group in groups_of(samples, self.batch_size):
                batch, stats = self.make_batch(Task(group, task.draws))
                total += stats
                if fields is None and batch is not None:
                    fields = list(describe_fields(batch))
        return Loaded(fields, total)
