"""Running tasks in order: in this thread, in threads, or in processes. The results are the same."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader

from mmproc.core import buffers
from mmproc.core.errors import ConfigError, suggest
from mmproc.datasets.sampling import Task
from .assembly import Job, TaskResult
from .transport import Failure, Receiver, Sender, WorkerMessage, unless_failed


class Workers:
    """Does each task in the caller's thread, when its result is asked for."""

    def __init__(self, count: int = 0, prefetch: int = 0) -> None:
        self._count, self._prefetch = count, prefetch
        self._pool = buffers.BufferPool(max_idle=count * prefetch + 3)

    def do(self, job: Job, task: Task) -> TaskResult:
        token = buffers.allocator.set(self._pool)
        try:
            return job(task)
        finally:
            buffers.allocator.reset(token)

    def run(self, job: Job, tasks: Iterator[Task]) -> Iterator[TaskResult]:
        # Not map(), which would take a StopIteration from a task for its own end.
        return (self.do(job, task) for task in tasks)

    def close(self) -> None:
        pass


class Threads(Workers):
    _executor: ThreadPoolExecutor | None = None

    def run(self, job: Job, tasks: Iterator[Task]) -> Iterator[TaskResult]:
        if self._executor is None:
            openmp = ThreadpoolController().select(user_api="openmp")
            self._executor = ThreadPoolExecutor(self._count, "mmproc", _keep_to_one_core, (openmp,))
        executor = self._executor
        pending: deque[Future[TaskResult]] = deque()
        try:
            pending.extend(executor.submit(self.do, job, task) for task in islice(tasks, self._count * self._prefetch))
            while pending:
                pending.extend(executor.submit(self.do, job, task) for task in islice(tasks, 1))
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)
            self._executor = None


def _keep_to_one_core(openmp: ThreadpoolController) -> None:
    """Limit this thread as torch limits a worker process. OpenMP's limit is per thread, unlike torch's."""
    torch.get_num_threads()  # torch sets its own limit the first time that a thread asks.
    openmp.limit(limits=1)


class Processes(Workers):
    """Starts processes for each run, so that they see the dataset as it is then. `persistent` ones start once."""

    def __init__(self, count: int, prefetch: int, context: Any, persistent: bool) -> None:
        super().__init__()
        self._options = {"num_workers": count, "prefetch_factor": prefetch, "multiprocessing_context": context}
        self._persistent = persistent
        self._running: _ProcessPool | None = None

    def run(self, job: Job, tasks: Iterator[Task]) -> Iterator[TaskResult]:
        if not self._persistent:
            self.close()
        pool = self._running = self._running or _ProcessPool(job, self._options)
        try:
            yield from pool.run(tasks)
        except (Exception, KeyboardInterrupt):
            self.close()
            raise
        finally:
            if not self._persistent:
                pool.close()

    def close(self) -> None:
        if self._running is not None:
            self._running.close()
        self._running = None


class _ProcessPool:
    """torch's DataLoader starts, watches and stops the processes."""

    def __init__(self, job: Job, options: dict[str, Any]) -> None:
        self._queue, self._receiver = _TaskQueue(), Receiver()
        self._messages: Any = iter(())
        self._loader: DataLoader[WorkerMessage] = DataLoader(
            _InWorker(job),  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._queue,
            collate_fn=_unchanged,
            persistent_workers=True,
            generator=torch.Generator(),  # Or it would take a seed from the trainer's generator.
            **options,
        )

    def run(self, tasks: Iterator[Task]) -> Iterator[TaskResult]:
        self._queue.tasks = iter(())
        for message in self._messages:  # These are of an epoch that was left early. Unpacking frees their blocks.
            self._receiver.unpack(message)
        self._queue.tasks = tasks
        self._messages = iter(self._loader)
        for message in self._messages:
            yield unless_failed(self._receiver.unpack(message))

    def close(self) -> None:
        if hasattr(self._messages, "_shutdown_workers"):
            self._messages._shutdown_workers()  # Left to its destructor, a traceback could keep them alive.
        self._messages = iter(())
        self._receiver.forget_blocks()


class _TaskQueue:
    def __init__(self) -> None:
        self.tasks: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        while (task := next(self.tasks, None)) is not None:
            yield task


def _unchanged(message: Any) -> Any:
    return message


class _InWorker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._sender = Sender()

    def __getitem__(self, task: Task) -> WorkerMessage:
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
    persistent: bool = False

    def start(self) -> Workers:
        if self.kind == "processes":
            return Processes(self.count, self.prefetch, self.context, self.persistent)
        return Threads(self.count, self.prefetch) if self.kind == "threads" else Workers()

    def __str__(self) -> str:
        return (
            f"{self.count} {self.kind}, because {self.reason}" if self.count else f"no workers, because {self.reason}"
        )


def choose_workers(
    hazard: str | None,
    count: int,
    wanted: str = "auto",
    prefetch: int = 2,
    context: Any = None,
    persistent: bool = False,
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
    kind, reason = ("processes", hazard) if hazard else ("threads", "every stage is safe in threads")
    return WorkerChoice(kind, count, reason, prefetch, context, persistent)
