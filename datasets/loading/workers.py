"""Running tasks in order: in this thread, in threads, or in processes. The results are the same."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from multiprocessing.util import Finalize
from queue import SimpleQueue
from threading import Thread, current_thread
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data._utils.pin_memory import pin_memory

from mmproc.core import buffers
from mmproc.core.background import in_background
from mmproc.core.errors import ConfigError, suggest
from mmproc.datasets.sampling import Task
from .assembly import Job, TaskResult
from .process_pool import SECONDS_TO_STOP, ProcessPool


class Workers:
    """Does each task in the caller's thread, when its result is asked for."""

    def __init__(self, count: int = 0, prefetch: int = 0) -> None:
        self.count, self._prefetch = count, prefetch
        self._pool = buffers.BufferPool(max_idle=count * prefetch + 3)

    def do(self, job: Job, task: Task) -> TaskResult:
        token = buffers.allocator.set(self._pool)
        try:
            return job(task)
        finally:
            buffers.allocator.reset(token)

    def run(self, job: Job, tasks: Iterator[Task]) -> Generator[TaskResult, None, None]:
        # Not map(), which would take a StopIteration from a task for its own end.
        return (self.do(job, task) for task in tasks)

    def close(self) -> None:
        pass


class Caller(Workers):
    """For a job that seeds the global generators. A background thread must not, so a process does its tasks."""

    def __init__(self) -> None:
        super().__init__()
        self._process = Processes(1, 2, "fork", persistent=False)

    def run(self, job: Job, tasks: Iterator[Task]) -> Generator[TaskResult, None, None]:
        for task in tasks:
            if in_background():
                yield from self._process.run(job, chain([task], tasks))
                return
            yield self.do(job, task)

    def close(self) -> None:
        self._process.close()


class Threads(Workers):
    """Starts threads for each run. A ThreadPoolExecutor would keep the program from ending if one of them hung."""

    _stop: Callable[[], Any] = staticmethod(lambda: None)

    @cached_property
    def _openmp(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="openmp")

    def run(self, job: Job, tasks: Iterator[Task]) -> Generator[TaskResult, None, None]:
        self.close()
        queue, pending = SimpleQueue[Any](), deque[Future[TaskResult]]()
        arguments = partial(self.do, job), queue, self._openmp
        threads = [Thread(target=_work, args=arguments, name="mmproc", daemon=True) for _ in range(self.count)]
        for thread in threads:
            thread.start()
        stop = self._stop = Finalize(None, _stop_threads, (threads, queue, pending), exitpriority=0)

        def submit(count: int) -> None:
            for task in islice(tasks, count):
                pending.append(future := Future[TaskResult]())
                _unfinished.add(future)
                future.add_done_callback(_unfinished.discard)
                queue.put((future, task))

        try:
            submit(self.count * self._prefetch)
            while pending:
                submit(1)
                pending[0].exception()  # It stays in `pending` until it is done.
                yield pending.popleft().result()
        finally:
            stop()

    def close(self) -> None:
        self._stop()


def _work(do: Job, queue: SimpleQueue[Any], openmp: ThreadpoolController) -> None:
    # Keep to one core, as a worker process does. OpenMP's limit is per thread, unlike torch's.
    torch.get_num_threads()  # torch sets its own limit the first time that a thread asks.
    openmp.limit(limits=1)
    for future, task in iter(queue.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(do(task))
            except BaseException as error:
                future.set_exception(error)
        del future  # It holds the batch, whose memory is wanted for another.


def _stop_threads(threads: list[Thread], queue: SimpleQueue[Any], pending: deque[Future[TaskResult]]) -> None:
    """A thread cannot be killed, so one that hangs in a task is left behind."""
    for future in pending:
        future.cancel()
        _unfinished.discard(future)
    for _ in threads:
        queue.put(None)
    deadline = time.monotonic() + SECONDS_TO_STOP
    for thread in threads:
        if thread is not current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


_unfinished: set[Future[TaskResult]] = set()


def _finish_tasks() -> None:
    """A lock that a thread holds during a fork stays locked in the child, so threads finish their tasks first."""
    if current_thread().name != "mmproc":
        wait(_unfinished.copy(), 2 * SECONDS_TO_STOP)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_tasks, after_in_child=_unfinished.clear)


class Processes(Workers):
    """Starts processes for each run, so that they see the dataset as it is then. `persistent` ones start once."""

    def __init__(self, count: int, prefetch: int, context: Any, persistent: bool) -> None:
        super().__init__(count, prefetch)
        self._context, self._persistent = context, persistent
        self._running: ProcessPool | None = None

    def run(self, job: Job, tasks: Iterator[Task]) -> Generator[TaskResult, None, None]:
        if not (self._persistent and self._running and self._running.is_usable):
            self.close()
        pool = self._running = self._running or ProcessPool(job, self.count, self._context)
        try:
            yield from pool.run(tasks, self._prefetch)
        except (Exception, KeyboardInterrupt):
            self.close()
            raise
        finally:
            if not self._persistent and self._running is pool:
                self.close()

    def close(self) -> None:
        if self._running is not None:
            self._running.close()
        self._running = None


@dataclass
class WorkerChoice:
    """How a loader does its work, and why."""

    kind: str
    count: int
    reason: str
    prefetch: int = 2
    context: Any = None
    persistent: bool = False
    is_auto: bool = True

    def start(self, needs_seeding: bool = False) -> Workers:
        """`needs_seeding` says that the job seeds the global generators."""
        if self.kind == "processes":
            return Processes(self.count, self.prefetch, self.context, self.persistent)
        if self.kind == "threads":
            return Threads(self.count, self.prefetch)
        return Caller() if needs_seeding else Workers()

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
    return WorkerChoice(kind, count, reason, prefetch, context, persistent, wanted == "auto")


def pinned(results: Iterator[TaskResult]) -> Generator[TaskResult, None, None]:
    """The results, pinned by a thread that works one batch ahead. torch's allocator reuses the pinned memory."""
    device = torch.accelerator.current_device_index()

    def pin(result: TaskResult | Exception) -> TaskResult:
        if isinstance(result, Exception):
            raise result
        torch.accelerator.set_device_index(device)  # Or the thread would open a context on the first device.
        return result._replace(value=pin_memory(result.value))

    def or_error() -> Iterator[TaskResult | Exception]:
        try:
            yield from results
        except Exception as error:  # It must wait its turn, after the batch before it.
            yield error

    yield from Threads(1, 1).run(pin, or_error())  # type: ignore[arg-type]
