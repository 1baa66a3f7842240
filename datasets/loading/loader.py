"""The loader: epochs, counts, keeping ranks in step, and resuming."""

import operator
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from torch.utils.data import SequentialSampler

from mmproc.core.errors import ConfigError
from mmproc.core.rng import SeedContext
from mmproc.core.stats import Stats
from mmproc.datasets.dataset import DatasetView, nothing_left, short_digest
from mmproc.datasets.sampling import (
    SKIPPED,
    IndexSchedule,
    PlanCheck,
    RankOptions,
    StreamPosition,
    StreamSchedule,
    Task,
    group_size,
)
from . import state
from .assembly import BatchAssembler, BatchMaker
from .epoch import Epoch
from .handover import ThreadsFirst, can_hand_over
from .resuming import as_on_other_ranks, take_over_indices, take_over_stream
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
        self.pack: int | None = settings["pack"]
        self.steps_per_epoch: int | None = settings["steps_per_epoch"]
        self.valid_count: int | None = None
        self._view, self._schedule, self._rank_options, self._settings = view, schedule, rank_options, settings
        self._make_assembler, self._worker_options, self._rebuild = make_assembler, worker_options, rebuild
        self._ranks = rank_options.current()
        self.workers = choose_workers(self._job().thread_hazard(), *worker_options)
        self._running: tuple[Any, Workers] | None = None
        self._progress = state.Progress()
        self._begun = self._resumed = self._announced = self._has_handed_over = False
        self._loops = self._given = 0
        self._position: StreamPosition | None = None
        self._last_in_stream: state.Progress | None = None
        self._disagreement: ConfigError | None = None
        self._identity: tuple[int, dict[str, Any]] | None = None

    def with_options(self, **options: Any) -> "Loader":
        """A new loader, in which `options` replace those arguments of `build_loader`."""
        return self._rebuild(**options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def close(self) -> None:
        """Stop the workers now, not when the loader is collected. Another loop starts them again."""
        self._loops += 1
        self._stop_workers()
        if self._position and not (self._view.stream and self._view.stream.runs_user_code):
            self._position.close()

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
    def step(self) -> int:
        """The steps of `epoch` that are done. After a change of the ranks, it counts as if these had taken them."""
        return 0 if self._progress.finished else self._progress.step

    @property
    def stats(self) -> Stats:
        """This rank's counts, for the batches given out so far in the latest epoch."""
        return deepcopy(self._progress.stats)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop give `epoch`. After `load_state_dict`, the saved epoch keeps its position."""
        self._disagreement = None
        if self._begun or self._progress.finished or epoch != self._progress.epoch:
            self._start_epoch(operator.index(epoch))
            self._begun = False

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
        if self._disagreement:
            raise self._disagreement
        if self._begun or self._progress.finished:
            # One rank may have looked at a batch alone, and must not get an epoch ahead of the others by that.
            was_a_look = self._ranks.world_size > 1 and self._given <= 1 and not self._progress.finished
            self._start_epoch(self._progress.epoch + (not was_a_look))
        self._begun, self._given = True, 0
        loop = self._loops = self._loops + 1
        progress, process = self._progress, os.getpid()
        job, workers = self._start_workers()
        check = self._plan_check(progress, layout=self._running and self._running[0][0])
        seeding = SeedContext(self.seed, progress.epoch)
        epoch = Epoch(job, workers, self._schedule, seeding, self._ranks, progress, self.steps_per_epoch, self.training)
        with closing(epoch.batches(self._tasks(progress), self.pin_memory)) as batches:
            for batch, valid_count in batches:
                self.valid_count = valid_count
                self._given += 1
                self._compare_ranks(check, is_finished=False)
                yield batch
                if loop != self._loops:
                    raise RuntimeError(
                        "this loop over the loader has been replaced by a later one, or the loader was closed"
                    )
                if self.workers.count and process != os.getpid():
                    raise RuntimeError("this loop's workers belong to the process that was forked. Start another loop.")
        progress.finished = True
        self._compare_ranks(check, is_finished=True)
        self._check_counts(progress.stats)

    def _plan_check(self, progress: state.Progress, layout: Any) -> PlanCheck | None:
        """None without a process group of all the ranks."""
        if not self._ranks.world_size == group_size() > 1:
            return None
        seeding, step = SeedContext(self.seed, progress.epoch), progress.step
        grouping = [self._settings[key] for key in ("batch_size", "max_tokens", "pack", "drop_last")]
        records = short_digest(
            [layout, *((leaf.records_digest, leaf.content_digest(False)) for leaf in self._view.leaves)]
        )

        def plan() -> dict[str, Any] | None:
            order = self._schedule.order_digest(seeding, self._ranks)
            about = {"records": records, "seed": self.seed, "epoch": seeding.epoch, "first step": step}
            return None if order is None else about | {"digest": short_digest((order, grouping, records, step))}

        return PlanCheck(self._view.label, plan)

    def _compare_ranks(self, check: PlanCheck | None, is_finished: bool) -> None:
        try:
            if check is not None:
                check.after(self._given, is_finished)
        except ConfigError as error:
            self._disagreement = ConfigError(str(error))  # It holds until the user sets the epoch or loads a state.
            raise

    def _resolve_ranks(self) -> None:
        """Frameworks start the process group after the loader was built. The epoch then starts again, split."""
        if (ranks := self._rank_options.current()) != self._ranks:
            self._ranks, self._progress, self._begun = ranks, state.Progress(self.epoch), False
            self._follow(self._progress)
            self._last_in_stream = None
            self._loops += 1

    def _job(self) -> BatchMaker:
        may_fill = self._ranks.world_size > 1 or self._settings["steps_per_epoch"] is not None
        return BatchMaker(self._view, self._make_assembler(masked=may_fill and not self.training))

    def _start_workers(self) -> tuple[BatchMaker, Workers]:
        """Reuses the last epoch's Workers, unless the indices, the ranks or the kind that is needed have changed."""
        layout, job = self._schedule.refresh(), self._job()
        self.workers = choice = choose_workers(
            job.thread_hazard() or self._reason_against_threads(), *self._worker_options
        )
        may_change = choice.kind == "threads" and choice.is_auto and job.is_built_in_image_work and can_hand_over()
        conditions = layout, self._ranks, choice.kind, job.needs_seeding, may_change
        if self._running is None or self._running[0] != conditions:
            self._stop_workers()
            workers = ThreadsFirst(choice.count, choice.prefetch) if may_change else choice.start(job.needs_seeding)
            self._running = conditions, workers
        return job, self._running[1]

    def _reason_against_threads(self) -> str | None:
        """The reason for processes, if threads have ever had to hand over to them."""
        self._has_handed_over |= (
            isinstance(workers := self._running and self._running[1], ThreadsFirst) and workers.has_handed_over
        )
        return "threads spent too long waiting" if self._has_handed_over else None

    def _stop_workers(self) -> None:
        if self._running is not None:
            self._running[1].close()
        self._running = None

    def _tasks(self, progress: state.Progress) -> Iterator[Task]:
        """In training with `steps_per_epoch`, an epoch of a stream goes on where the last one stopped."""
        schedule, steps, position = self._schedule, self.steps_per_epoch, self._position
        seeding, handover = SeedContext(self.seed, progress.epoch), progress.handover
        if isinstance(schedule, IndexSchedule):
            return schedule.tasks(seeding, self._ranks)
        if not (steps and self.training):
            done = progress.step - (handover.step if handover else 0)
            return chain(repeat(SKIPPED, progress.step), schedule.tasks(seeding, self._ranks, done))
        last, is_latest = self._last_in_stream, True
        if position is None or (position.ranks, position.steps) != (self._ranks, steps):
            is_iterator = any(isinstance(leaf.stream and leaf.stream.origin, Iterator) for leaf in self._view.leaves)
            position = self._position = StreamPosition(schedule, self.seed, self._ranks, steps, is_iterator, handover)
            if last and last.mark and not is_iterator:
                position.resume(last.epoch, last.mark)
                schedule.mark = last.mark
            is_latest = False
        if last and last.stream_start:
            position.starts[last.epoch] = last.stream_start
        if last and progress.epoch == last.epoch + 1:
            position.leave(last.epoch, last.step, is_latest)
        tasks = position.tasks(progress.epoch, lambda: progress.step)
        progress.stream_start, self._last_in_stream = position.starts[progress.epoch], progress
        return tasks

    def _check_counts(self, stats: Stats) -> None:
        if stats.read and not stats.kept and self.world_size == 1:
            raise nothing_left(stats)
        if stats.kept < stats.read * _WARN_IF_KEPT_UNDER:
            warnings.warn(f"Nearly all samples were dropped: {'; '.join(str(stats).splitlines())}", stacklevel=3)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given out. It holds plain values, for any checkpoint or for JSON."""
        self._resolve_ranks()
        return state.save(self._progress, self._ranks.rank, self._identity_in(self._progress.epoch))

    def load_state_dict(self, saved: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next loop give the rest of the epoch in `saved`, which is one rank's state or a list of all ranks'.

        The workers may differ. So may the ranks, and with them `batch_size`, `max_tokens` and `steps_per_epoch`.
        """
        self._resolve_ranks()
        self._schedule.refresh()
        self._identity = None
        states: list[Any] = list(saved) if isinstance(saved, list | tuple) and saved else [saved]
        by_rank = state.read_all(states, self._view)
        own = next((each for each in states if each["rank"] == self._ranks.rank), states[0])
        progress, identity = state.read(own, self._ranks.rank, self._view)
        has_other_ranks = identity.get("world_size") != self._ranks.world_size
        self._schedule.estimated_epoch = progress.epoch if progress.is_of_format_1 else None
        try:
            self._follow(progress)
            current = self._identity_in(progress.epoch)
            if has_other_ranks:
                current = as_on_other_ranks(current, identity)
            if difference := state.first_difference(identity, current):
                raise ConfigError(f"the loader cannot resume from this state: {difference}")
            if has_other_ranks:
                progress = self._taken_over(by_rank, identity)
            self._progress, self._begun, self._resumed = progress, False, True
        finally:
            self._follow(self._progress)
        self._position = self._disagreement = None
        self._last_in_stream = progress
        self._loops += 1

    def _taken_over(self, saved: dict[int, state.Progress], old: dict[str, Any]) -> state.Progress:
        if isinstance(self._schedule, StreamSchedule):
            return take_over_stream(self._schedule, self._view, self.seed, self._ranks, saved, old, self._goes_on)
        keeps_step = self._settings["steps_per_epoch"] is not None
        return take_over_indices(self._schedule, self.seed, self._ranks, saved, old, self.steps_per_epoch, keeps_step)

    def _follow(self, progress: state.Progress) -> None:
        """Tell the schedule what other ranks have left, and where in a stream it can go on."""
        if isinstance(self._schedule, IndexSchedule):
            self._schedule.handover = progress.handover
        else:
            self._schedule.rest, self._schedule.mark = progress.handover and progress.handover.rest, progress.mark

    def _start_epoch(self, epoch: int) -> None:
        last, self._progress = self._progress, state.Progress(epoch)
        if self._goes_on:
            self._progress.handover = last.handover
            self._progress.mark = last.mark._replace(step=0) if last.mark and epoch == last.epoch + 1 else None
        self._follow(self._progress)

    @property
    def _goes_on(self) -> bool:
        """Whether each epoch goes on where the last one stopped in a stream."""
        return bool(isinstance(self._schedule, StreamSchedule) and self.steps_per_epoch and self.training)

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
