"""The loader: epochs, counts, keeping ranks in step, and resuming."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
import torch.distributed
from torch.utils.data import SequentialSampler
from torch.utils.data._utils.pin_memory import pin_memory

from mmproc.core.errors import ConfigError
from mmproc.core.rng import SeedContext
from mmproc.core.stats import Stats
from mmproc.datasets.dataset import DatasetView, nothing_left, report_faults
from mmproc.datasets.sampling import IndexSchedule, RankOptions, StreamSchedule, Task
from . import state
from .assembly import BatchAssembler, BatchMaker, Job, TaskResult
from .workers import Workers, choose_workers

_WARN_IF_KEPT_UNDER = 0.1


@dataclass
class _EpochSetter:
    set_epoch: Callable[[int], None]


class _SequentialEpochSetter(_EpochSetter, SequentialSampler):
    """By this type, Lightning tells that a loader does not shuffle."""


class Loader:
    """Each loop over it is one epoch. Make one with `build_loader`, which explains the options.

    Attributes:
        dataset: The dataset that it was given.
        workers: The kind and number of workers. Its `str` says why they were chosen.
        valid_count: How many rows of the latest batch count, if it is a filler or `pad_last` is set. They come first.

    Args:
        view: The unwrapped dataset.
        schedule: Plans the tasks of each epoch.
        rank_options: The `rank` and `world_size` that were given.
        settings: The options that decide the batches, which a resumed run must share.
        make_assembler: Makes the BatchAssembler for an epoch.
        worker_options: The arguments of `choose_workers` after the first.
        pin_memory: Whether to pin each batch's memory.
        rebuild: Calls `build_loader` again, for `with_options`.
    """

    batch_sampler = None  # Lightning reads this of whatever has a `sampler`.

    def __init__(
        self,
        view: DatasetView,
        schedule: IndexSchedule | StreamSchedule,
        rank_options: RankOptions,
        settings: dict[str, Any],
        make_assembler: Callable[..., BatchAssembler],
        worker_options: tuple[Any, ...],
        pin_memory: bool,
        rebuild: Callable[..., "Loader"],
    ) -> None:
        self.dataset, self.pin_memory = view.dataset, pin_memory
        self.seed: int = settings["seed"]
        self.training: bool = settings["training"]
        self.batch_size: int | None = settings["batch_size"]
        self.steps_per_epoch: int | None = settings["steps_per_epoch"]
        self.valid_count: int | None = None
        self._view, self._schedule, self._rank_options, self._settings = view, schedule, rank_options, settings
        self._make_assembler, self._worker_options, self._rebuild = make_assembler, worker_options, rebuild
        self._ranks = rank_options.current()
        self.workers = choose_workers(self._job().thread_hazard(), *worker_options)
        self._running: tuple[Any, Workers] | None = None
        self._progress = state.Progress()
        self._begun = self._resumed = self._announced = False
        self._loops = self._given = 0
        self._identity: tuple[int, dict[str, Any]] | None = None

    def with_options(self, **options: Any) -> "Loader":
        """A new loader, in which `options` replace those arguments of `build_loader`."""
        return self._rebuild(**options)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_agreement_group"} | {"_running": None}

    def close(self) -> None:
        """Stop the workers now, not when the loader is collected. Another loop starts them again."""
        self._loops += 1
        self._stop_workers()

    @property
    def rank(self) -> int:
        """The number of this process among those that share the data."""
        return self._rank_options.current().rank

    @property
    def world_size(self) -> int:
        """The number of processes that share the data."""
        return self._rank_options.current().world_size

    @property
    def has_length(self) -> bool:
        """False for a stream without `steps_per_epoch`."""
        return self.steps_per_epoch is not None or isinstance(self._schedule, IndexSchedule)

    @property
    def sampler(self) -> "_EpochSetter":
        """Lightning, and loops that were written for torch's DataLoader, call `loader.sampler.set_epoch`."""
        return (_EpochSetter if self._settings["shuffle"] else _SequentialEpochSetter)(self._announce_epoch)

    def _announce_epoch(self, epoch: int) -> None:
        """`set_epoch` for trainers. If a loader has no length, Lightning has begun the epoch before it calls this."""
        if self.has_length or not (self.training and self._begun):
            self.set_epoch(epoch)
        elif not self._announced and (epoch or self._resumed):
            raise ConfigError(
                "the trainer fetches ahead in a stream, so this loader cannot resume where training stopped. Use "
                "mmproc.frameworks.lightning.DataModule, or give the loader `steps_per_epoch`."
            )
        self._announced = True

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or the next one if the last loop ran to its end."""
        return self._progress.epoch + self._progress.finished

    @property
    def stats(self) -> Stats:
        """This rank's counts, for the batches given out so far in the latest epoch."""
        return deepcopy(self._progress.stats)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop give `epoch`. After `load_state_dict`, the saved epoch keeps its position."""
        if self._begun or self._progress.finished or epoch != self._progress.epoch:
            self._progress, self._begun = state.Progress(operator.index(epoch)), False

    def __len__(self) -> int:
        """The steps that are planned. On a single rank, a batch that is wholly dropped is left out."""
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch
        if isinstance(self._schedule, StreamSchedule):
            raise TypeError("a loader over a stream has no length, unless it is given `steps_per_epoch`")
        if not self._begun or self._progress.finished:
            self._schedule.refresh()
        return len(self._schedule.plan(SeedContext(self.seed, self.epoch), self._rank_options.current()))

    def __iter__(self) -> Iterator[Any]:
        self._resolve_ranks()
        if self._begun or self._progress.finished:
            # One rank may have looked at a batch alone, and must not get an epoch ahead of the others by that.
            was_a_look = self._ranks.world_size > 1 and self._given <= 1 and not self._progress.finished
            self._progress = state.Progress(self._progress.epoch + (not was_a_look))
        self._begun, self._given = True, 0
        loop = self._loops = self._loops + 1
        progress = self._progress
        for batch in self._batches(progress):
            self._given += 1
            yield pin_memory(batch) if self.pin_memory else batch
            if loop != self._loops:
                raise RuntimeError(
                    "this loop over the loader has been replaced by a later one, or the loader was closed"
                )
        progress.finished = True
        self._check_counts(progress.stats)

    def _resolve_ranks(self) -> None:
        """Frameworks start the process group after the loader was built. The epoch then starts again, split."""
        if (ranks := self._rank_options.current()) != self._ranks:
            self._ranks, self._progress, self._begun = ranks, state.Progress(self.epoch), False
            self._loops += 1

    def _job(self) -> BatchMaker:
        may_fill = self._ranks.world_size > 1 or self._settings["steps_per_epoch"] is not None
        return BatchMaker(self._view, self._make_assembler(masked=may_fill and not self.training))

    def _start_workers(self, job: BatchMaker) -> Workers:
        """Reuses the last epoch's Workers, unless the indices, the ranks or the kind that is needed have changed."""
        self.workers = choose_workers(job.thread_hazard(), *self._worker_options)
        conditions = self._schedule.refresh(), self._ranks, self.workers.kind
        if self._running is None or self._running[0] != conditions:
            self._stop_workers()
            self._running = conditions, self.workers.start()
        return self._running[1]

    def _stop_workers(self) -> None:
        if self._running is not None:
            self._running[1].close()
        self._running = None

    def _batches(self, progress: state.Progress) -> Iterator[Any]:
        seeding, job = SeedContext(self.seed, progress.epoch), self._job()
        workers = self._start_workers(job)
        tasks = self._schedule.tasks(seeding, self._ranks)
        results = workers.run(job, islice(tasks, progress.step, self.steps_per_epoch))
        fallback_tasks = islice(self._fallback_tasks(seeding), progress.fallback_tasks, None)
        needs_every_step = self._ranks.world_size > 1 or self.steps_per_epoch is not None
        while True:
            result = next(results, None)
            if not self._takes_step(progress.step, has_own=result is not None):
                break
            batch, stats, valid_rows = result or TaskResult(None, Stats())
            is_masked = self._settings["pad_last"] if batch is not None else not self.training
            self.valid_count = valid_rows if is_masked else None
            if batch is None and needs_every_step:
                batch = self._fallback_batch(partial(workers.do, job), fallback_tasks, progress)
            progress.step += 1
            progress.stats += stats
            if stats.faults:
                report_faults(stats.faults, progress.stats.skipped.total(), self._view.max_faults)
            if batch is not None:
                yield batch
        if self.steps_per_epoch and not self.training and next(tasks, None) is not None:
            warnings.warn(
                f"steps_per_epoch={self.steps_per_epoch} ended this evaluation before the data did", stacklevel=3
            )

    def _takes_step(self, step: int, has_own: bool) -> bool:
        if self.steps_per_epoch is not None:
            return step < self.steps_per_epoch
        if self._ranks.world_size == 1 or isinstance(self._schedule, IndexSchedule):
            return has_own
        anyone_has = torch.tensor(int(has_own), device="cpu")
        torch.distributed.all_reduce(anyone_has, torch.distributed.ReduceOp.MAX, self._agreement_group)
        return bool(anyone_has)

    @cached_property
    def _agreement_group(self) -> Any:
        """A group of our own on the CPU, so that this neither waits for the GPU nor mixes with the trainer's calls."""
        return torch.distributed.new_group(backend="gloo")

    def _fallback_tasks(self, seeding: SeedContext) -> Iterator[Task | None]:
        """Endless tasks for steps that have no samples. None follows each full round of the dataset."""
        while True:
            yield from self._schedule.fallback_tasks(seeding, self._ranks)
            yield None
            seeding = seeding.branch("again")

    def _fallback_batch(self, job: Job, tasks: Iterator[Task | None], progress: state.Progress) -> Any:
        """For a step with no samples: others in training, and a filler in evaluation. Neither is counted."""
        tried, rounds = Stats(), 0
        while rounds < 2:  # The first round may have been nearly used up.
            task = next(tasks)
            progress.fallback_tasks += 1
            if task is None:
                rounds += 1
                tried = tried if rounds == 2 else Stats()
            elif (result := job(task._replace(is_filler=not self.training))).value is not None:
                return result.value
            else:
                tried += result.stats
        raise nothing_left(tried)

    def _check_counts(self, stats: Stats) -> None:
        if stats.read and not stats.kept and self.world_size == 1:
            raise nothing_left(stats)
        if stats.kept < stats.read * _WARN_IF_KEPT_UNDER:
            warnings.warn(f"Nearly all samples were dropped: {'; '.join(str(stats).splitlines())}", stacklevel=3)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given out. It holds plain values, for any checkpoint or for JSON."""
        self._resolve_ranks()
        return state.save(self._progress, self._ranks.rank, self._identity_in(self._progress.epoch))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next loop give the rest of the epoch in `saved`. The number and kind of workers may differ."""
        self._resolve_ranks()
        self._schedule.refresh()
        self._identity = None
        progress, identity = state.read(saved, self._ranks.rank, self._view)
        if difference := state.first_difference(identity, self._identity_in(progress.epoch)):
            raise ConfigError(f"the loader cannot resume from this state: {difference}")
        self._progress, self._begun, self._resumed = progress, False, True
        self._loops += 1

    def _identity_in(self, epoch: int) -> dict[str, Any]:
        """What a resumed run must have in common with this one. A trainer may ask at every step, so it is kept."""
        if self._identity is None or self._identity[0] != self._loops:
            self._identity = self._loops, self._view.identity("the dataset") | state.file_identity(self._view)
        identity = self._settings | {"world_size": self._ranks.world_size} | self._identity[1]
        if isinstance(self._schedule, IndexSchedule):
            identity[state.ORDER] = self._schedule.order_digest(SeedContext(self.seed, epoch), self._ranks)
        return identity

    def __repr__(self) -> str:
        return f"Loader({self.dataset!r}; {self.workers})"
