"""The steps of one epoch on one rank: taking as many as the others, and filling those that have no samples."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data._utils.pin_memory import pin_memory

from mmproc.core.background import call_isolated
from mmproc.core.rng import SeedContext
from mmproc.core.stats import Stats
from mmproc.datasets.dataset import nothing_left, report_faults
from mmproc.datasets.sampling import (
    IndexSchedule,
    Mark,
    Ranks,
    StreamSchedule,
    Task,
    group_size,
    on_any_rank,
    post_steps,
)
from . import state
from .assembly import BatchMaker, TaskResult
from .workers import Workers, pinned


@dataclass
class Epoch:
    """Gives each batch with the number of its valid rows, or None if all are valid. It keeps `progress` up to date."""

    job: BatchMaker
    workers: Workers
    schedule: IndexSchedule | StreamSchedule
    seeding: SeedContext
    ranks: Ranks
    progress: state.Progress
    steps: int | None
    """The number of steps, if it is fixed."""
    training: bool

    def batches(self, tasks: Iterator[Task], pins: bool) -> Generator[tuple[Any, int | None], None, None]:
        progress, is_padded = self.progress, self.job.assembler.pad_to is not None
        fallback_tasks = islice(self._fallback_tasks(), progress.fallback_tasks, None)
        needs_every_step = self.ranks.world_size > 1 or self.steps is not None
        self._most_steps = self._compare_steps()
        marks = deque[Mark | None]()
        made = self.workers.run(self.job, _without_marks(islice(tasks, progress.step, self.steps), marks))
        pins_ahead = pins and self.workers.count > 0  # Without workers, nothing may be done ahead.
        with closing(made), closing(pinned(made) if pins_ahead else made) as results:
            while self._takes_step(has_own=(result := next(results, None)) is not None):
                batch, stats, valid_rows = result or TaskResult(None, Stats())
                is_masked = is_padded if batch is not None else not self.training
                needs_pinning = pins and (batch is None or not pins_ahead)
                if batch is None and needs_every_step:
                    batch = self._fallback_batch(fallback_tasks)
                progress.step += 1
                progress.stats += stats
                if result is not None and (mark := marks.popleft()):
                    progress.mark = mark._replace(step=progress.step)
                if stats.faults:
                    report_faults(stats.faults, progress.stats.skipped.total(), self.job.view.max_faults)
                if batch is not None:
                    yield pin_memory(batch) if needs_pinning else batch, valid_rows if is_masked else None
        if self.steps and not self.training and next(tasks, None) is not None:
            message = f"steps_per_epoch={self.steps} ended this evaluation before the data did"
            warnings.warn(f"{message}. If it is training, pass training=True.", stacklevel=3)

    def _compare_steps(self) -> Callable[[], int]:
        """A sampler may split by rank unevenly. Ranks that train in step have all posted before any of them ends."""
        schedule, seeding, ranks = self.schedule, self.seeding, self.ranks
        is_shared = isinstance(schedule, IndexSchedule) and ranks.world_size == group_size() > 1
        if not is_shared or schedule.order_digest(seeding, ranks) is not None:
            return lambda: 0
        topic = f"{self.job.view.label}/{seeding.epoch}/{schedule.grouping}"
        return post_steps(topic, sum(1 for _ in schedule.tasks(seeding, ranks)))

    def _takes_step(self, has_own: bool) -> bool:
        if self.steps is not None:
            return self.progress.step < self.steps
        if self.ranks.world_size == 1 or isinstance(self.schedule, IndexSchedule):
            return has_own or self.progress.step < self._most_steps()
        # Every rank takes the first step unasked, so that one can look at a batch by itself.
        return not self.progress.step or on_any_rank(has_own, self.job.view.label)

    def _fallback_tasks(self) -> Iterator[Task | None]:
        """Endless tasks for steps that have no samples. None follows each full round of the dataset."""
        seeding = self.seeding
        while True:
            yield from self.schedule.fallback_tasks(seeding, self.ranks)
            yield None
            seeding = seeding.branch("again")

    def _fallback_batch(self, tasks: Iterator[Task | None]) -> Any:
        """For a step with no samples: others in training, and a filler in evaluation. Neither is counted."""
        do = partial(call_isolated, self.workers.do) if self.job.needs_seeding else self.workers.do
        tried, rounds = Stats(), 0
        while rounds < 2:  # The first round may have been nearly used up.
            task = next(tasks)
            self.progress.fallback_tasks += 1
            if task is None:
                rounds += 1
                tried = tried if rounds == 2 else Stats()
            elif (result := do(self.job, task._replace(is_filler=not self.training))).value is not None:
                return result.value
            else:
                tried += result.stats
        raise nothing_left(tried)


def _without_marks(tasks: Iterator[Task], marks: deque[Mark | None]) -> Iterator[Task]:
    """A mark may be large, and the workers do not need it."""
    for task in tasks:
        marks.append(task.mark)
        yield task._replace(mark=None) if task.mark else task
