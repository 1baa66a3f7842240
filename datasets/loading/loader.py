"""The loader: epochs, counts, keeping ranks in step, and resuming."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch
import torch.distributed
from torch.utils.data import SequentialSampler
from torch.utils.data._utils.pin_memory import pin_memory

from ...core.errors import ConfigError
from ...core.randomness import Draws
from ...core.stats import Stats
from ..ranks import group_size
from ..reading import most_faults, nothing_left, report_faults
from . import state
from .batching import Loaded
from .fetching import innermost
from .schedule import IndexSchedule, Ranks, Task
from .streaming import StreamSchedule
from .workers import WorkerChoice, Workers

_WARN_IF_KEPT_UNDER = 0.1


@dataclass
class _EpochSetter:
    set_epoch: Callable[[int], None]


class _SequentialEpochSetter(_EpochSetter, SequentialSampler):
    """By this type, Lightning tells that a loader does not shuffle."""


@dataclass(eq=False, repr=False)
class Loader:
    """Each loop over it is one epoch. `build_loader` makes one."""

    dataset: Any
    workers: WorkerChoice
    seed: int
    training: bool
    steps_per_epoch: int | None
    pin_memory: bool
    _ranks: Ranks
    _schedule: IndexSchedule | StreamSchedule
    _job: Any
    _settings: dict[str, Any]
    _rebuild: Callable[..., "Loader"]
    _awaits_group: bool
    batch_sampler = None  # Lightning reads this of whatever has a `sampler`.

    def __post_init__(self) -> None:
        self._progress = state.Progress()
        self._begun = self._resumed = self._announced = False
        self._loops = self._given = 0
        self.valid_count: int | None = None
        """How many samples of the latest batch count, if it is a filler or `pad_last` is set. They come first."""

    def with_options(self, **options: Any) -> "Loader":
        """A new loader, with these of `build_loader`'s arguments changed."""
        return self._rebuild(**options)

    def _join_group(self) -> None:
        """Frameworks start the process group after the loader was built. Every rank would then get all the data."""
        if self._awaits_group and group_size() > 1:
            epoch, loops = self.epoch, self._loops
            self.close()
            vars(self).update(vars(self._rebuild()), _progress=state.Progress(epoch), _loops=loops + 1)

    @cached_property
    def _running(self) -> Workers:
        return self.workers.start(self._job)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_running", "_agreement_group")}

    def close(self) -> None:
        """Stop the workers now, not when the loader is collected. Another loop starts them again."""
        self._loops += 1
        if "_running" in vars(self):
            vars(self).pop("_running").close()

    @property
    def batch_size(self) -> int | None:
        size: int | None = self._settings["batch_size"]
        return size

    @property
    def rank(self) -> int:
        self._join_group()
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        self._join_group()
        return self._ranks.world_size

    @property
    def has_length(self) -> bool:
        return self.steps_per_epoch is not None or isinstance(self._schedule, IndexSchedule)

    @property
    def sampler(self) -> "_EpochSetter":
        """Lightning, and loops that were written for torch's DataLoader, call `loader.sampler.set_epoch`."""
        return (_EpochSetter if self._settings["shuffle"] else _SequentialEpochSetter)(self._announce_epoch)

    def _announce_epoch(self, epoch: int) -> None:
        """Of a loader with no length, Lightning holds a batch in advance, and fetches the first before this call."""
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
        """Choose the epoch of the next loop. After `load_state_dict`, the saved epoch keeps its position."""
        if self._begun or self._progress.finished or epoch != self._progress.epoch:
            self._progress, self._begun = state.Progress(operator.index(epoch)), False

    def __len__(self) -> int:
        """The steps that are planned. On a single rank, a batch that is wholly dropped is left out."""
        self._join_group()
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch
        if isinstance(self._schedule, StreamSchedule):
            raise TypeError("a loader over a stream has no length, unless it is given `steps_per_epoch`")
        return self._schedule.steps(Draws(self.seed, self.epoch))

    def __iter__(self) -> Iterator[Any]:
        self._join_group()
        if self._begun or self._progress.finished:
            # One rank may have looked at a batch alone, and must not get an epoch ahead of the others by that.
            was_a_look = self.world_size > 1 and self._given <= 1 and not self._progress.finished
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

    def _batches(self, progress: state.Progress) -> Iterator[Any]:
        draws = Draws(self.seed, progress.epoch)
        tasks = self._schedule.tasks(draws)
        results = self._running.run(islice(tasks, progress.step, self.steps_per_epoch))
        spares = islice(self._spares(draws), progress.spares, None)
        needs_every_step = self.world_size > 1 or self.steps_per_epoch is not None
        while True:
            loaded = next(results, None)
            if not self._takes_step(progress.step, has_own=loaded is not None):
                break
            batch, stats = loaded or Loaded(None, Stats())
            is_masked = self._settings["pad_last"] if batch is not None else not self.training
            self.valid_count = stats.kept if is_masked else None
            if batch is None and needs_every_step:
                batch = self._spare_batch(spares, progress)
            progress.step += 1
            progress.stats += stats
            if stats.faults:
                report_faults(stats.faults, progress.stats.skipped.total(), most_faults(innermost(self.dataset)))
            if batch is not None:
                yield batch
        if self.steps_per_epoch and not self.training and next(tasks, None) is not None:
            warnings.warn(
                f"steps_per_epoch={self.steps_per_epoch} ended this evaluation before the data did",
                stacklevel=3,
            )

    def _takes_step(self, step: int, has_own: bool) -> bool:
        if self.steps_per_epoch is not None:
            return step < self.steps_per_epoch
        if self.world_size == 1 or isinstance(self._schedule, IndexSchedule):
            return has_own
        anyone_has = torch.tensor(int(has_own), device="cpu")
        torch.distributed.all_reduce(anyone_has, torch.distributed.ReduceOp.MAX, self._agreement_group)
        return bool(anyone_has)

    @cached_property
    def _agreement_group(self) -> Any:
        """A group of our own on the CPU, so that this neither waits for the GPU nor mixes with the trainer's calls."""
        return torch.distributed.new_group(backend="gloo")

    def _spares(self, draws: Draws) -> Iterator[Task | None]:
        """Without end. None marks each time that all the samples have come."""
        while True:
            yield from self._schedule.spares(draws)
            yield None
            draws = draws.branch("again")

    def _spare_batch(self, spares: Iterator[Task | None], progress: state.Progress) -> Any:
        """Other samples in training, and a filler in evaluation. Neither is counted."""
        tried, rounds = Stats(), 0
        while rounds < 2:  # The first may have been nearly used up.
            task = next(spares)
            progress.spares += 1
            if task is None:
                rounds += 1
                tried = tried if rounds == 2 else Stats()
                continue
            batch, stats = self._running.do(task._replace(is_filler=not self.training))
            if batch is not None:
                return batch
            tried += stats
        raise nothing_left(tried)

    def _check_counts(self, stats: Stats) -> None:
        if stats.read and not stats.kept and self.world_size == 1:
            raise nothing_left(stats)
        if stats.kept < stats.read * _WARN_IF_KEPT_UNDER:
            warnings.warn(f"Nearly all samples were dropped: {'; '.join(str(stats).splitlines())}", stacklevel=3)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given out. Plain values: it goes into any checkpoint, or into JSON."""
        self._join_group()
        return state.save(self._progress, self.rank, self._traits(self._progress.epoch))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """The next loop gives the rest of the saved epoch. The number and kind of workers may differ."""
        progress, traits = state.read(saved, self.rank)
        if difference := state.first_difference(traits, self._traits(progress.epoch)):
            raise ConfigError(f"the loader cannot resume from this state: {difference}")
        self._progress, self._begun, self._resumed = progress, False, True
        self._loops += 1

    @cached_property
    def _dataset_traits(self) -> dict[str, Any]:
        return state.describe_dataset(self.dataset)

    def _traits(self, epoch: int) -> dict[str, Any]:
        traits = self._settings | self._dataset_traits
        if isinstance(self._schedule, IndexSchedule) and not self._schedule.splits_itself:
            traits["the order of the samples"] = self._schedule.order_digest(Draws(self.seed, epoch))
        return traits

    def __repr__(self) -> str:
        return f"Loader({self.dataset!r}; {self.workers})"
