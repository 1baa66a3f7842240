"""Running tasks in order: in this thread, in threads, or in processes. The results are the same."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader

from ...core import buffers
from ...core.errors import ConfigError, suggest
from .batching import Loaded
from .failures import Failure, unless_failed
from .schedule import Task
from .snapshot import snapshot_of
from .transport import Parcel, Receiver, Sender

Job = Callable[[Task], Loaded]


class Workers:
    """Does each task when its result is asked for."""

    def __init__(self, job: Job, count: int = 0, prefetch: int = 0) -> None:
        self._job, self._count, self._prefetch = job, count, prefetch
        self._pool = buffers.BufferPool(most_idle=count * prefetch + 3)

    def do(self, task: Task) -> Loaded:
        token = buffers.allocator.set(self._pool)
        try:
            return self._job(task)
        finally:
            buffers.allocator.reset(token)

    def run(self, tasks: Iterator[Task]) -> Iterator[Loaded]:
        # Not map(), which would take a StopIteration from a task for its own end.
        return (self.do(task) for task in tasks)

    def close(self) -> None:
        pass


class Threads(Workers):
    _executor: ThreadPoolExecutor | None = None

    def run(self, tasks: Iterator[Task]) -> Iterator[Loaded]:
        if self._executor is None:
            openmp = ThreadpoolController().select(user_api="openmp")
            self._executor = ThreadPoolExecutor(self._count, "mmproc", _keep_to_one_core, (openmp,))
        executor = self._executor
        pending: deque[Future[Loaded]] = deque()
        try:
            pending.extend(executor.submit(self.do, task) for task in islice(tasks, self._count * self._prefetch))
            while pending:
                pending.extend(executor.submit(self.do, task) for task in islice(tasks, 1))
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)
            self._executor = None


def _keep_to_one_core(openmp: ThreadpoolController) -> None:
    """As in a worker process. OpenMP's limit is per thread, unlike torch.set_num_threads."""
    torch.get_num_threads()  # torch sets its own limit the first time that a thread asks.
    openmp.limit(limits=1)


class Processes(Workers):
    """torch's DataLoader starts, watches and stops the processes. They stay for as long as the dataset is unchanged."""

    def __init__(self, job: Job, count: int, prefetch: int, context: Any) -> None:
        super().__init__(job)
        self._options: dict[str, Any] = {
            "num_workers": count,
            "prefetch_factor": prefetch,
            "multiprocessing_context": context,
        }
        self._queue = _TaskQueue()
        self._receiver = Receiver()
        self._loader: DataLoader[Parcel] | None = None
        self._parcels: Any = iter(())
        self._snapshot: int | None = None

    def run(self, tasks: Iterator[Task]) -> Iterator[Loaded]:
        try:
            self._start(tasks)
            for parcel in self._parcels:
                yield unless_failed(self._receiver.unpack(parcel))
        except (Exception, KeyboardInterrupt):
            self.close()
            raise

    def _start(self, tasks: Iterator[Task]) -> None:
        snapshot = snapshot_of(self._job)
        if snapshot is None or snapshot != self._snapshot:
            self.close()
        self._snapshot = snapshot
        self._queue.tasks = iter(())
        for parcel in self._parcels:  # Those of an epoch that was left early; unpacking them frees their blocks.
            self._receiver.unpack(parcel)
        self._queue.tasks = tasks
        if self._loader is None:
            self._loader = DataLoader(
                _InWorker(self._job),  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._queue,
                collate_fn=_as_it_is,
                persistent_workers=True,
                generator=torch.Generator(),  # or it would draw a seed from the trainer's
                **self._options,
            )
        self._parcels = iter(self._loader)

    def close(self) -> None:
        if hasattr(self._parcels, "_shutdown_workers"):
            self._parcels._shutdown_workers()  # Left to its destructor, a traceback could keep them alive.
        self._loader, self._parcels = None, iter(())
        self._receiver.forget_blocks()


class _TaskQueue:
    def __init__(self) -> None:
        self.tasks: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        while (task := next(self.tasks, None)) is not None:
            yield task


def _as_it_is(parcel: Any) -> Any:
    return parcel


class _InWorker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._sender = Sender()

    def __getitem__(self, task: Task) -> Parcel:
        buffers.allocator.set(self._sender.allocate)
        try:
            return self._sender.pack(self._job(task))
        except Exception as error:
            return self._sender.pack(Failure.of(error))


@dataclass
class WorkerChoice:
    """How a loader does its work, and why."""

    kind: str
    count: int
    reason: str
    prefetch: int = 2
    context: Any = None

    def start(self, job: Any) -> Workers:
        if self.kind == "processes":
            return Processes(job, self.count, self.prefetch, self.context)
        return Threads(job, self.count, self.prefetch) if self.kind == "threads" else Workers(job)

    def __str__(self) -> str:
        return (
            f"{self.count} {self.kind}, because {self.reason}" if self.count else f"no workers, because {self.reason}"
        )


def choose_workers(
    hazard: str | None, count: int, wanted: str = "auto", prefetch: int = 2, context: Any = None
) -> WorkerChoice:
    """`hazard` is the reason why threads cannot be used, if there is one."""
    if wanted not in (kinds := ("auto", "threads", "processes")):
        raise ConfigError(f"unknown value {wanted!r}.{suggest(wanted, kinds)}", "worker_type")
    if not count:
        return WorkerChoice("none", 0, "num_workers is 0")
    if wanted == "threads" and hazard:
        raise ConfigError(f"threads cannot be used, because {hazard}", "worker_type")
    if wanted == "processes" or (wanted == "auto" and context is not None):
        hazard = "they were asked for"
    return WorkerChoice(
        "processes" if hazard else "threads", count, hazard or "every stage is safe in threads", prefetch, context
    )
