"""Running tasks in order: in this thread, in threads, or in processes. The results are the same."""

import pickle
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import DataLoader
from xxhash import xxh3_64

from ...core import buffers
from ...core.errors import ProcessorError
from .batching import Loaded
from .schedule import Task
from .transport import Parcel, Receiver, Sender

Job = Callable[[Task], Loaded]
_MOST_SNAPSHOT_BYTES = 1 << 24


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
                yield _raised(self._receiver.unpack(parcel))
        except (Exception, KeyboardInterrupt):
            self.close()
            raise

    def _start(self, tasks: Iterator[Task]) -> None:
        snapshot = _snapshot(self._job)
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
            return self._sender.pack(_Failure.of(error))


class WorkerTraceback(Exception):
    """Shows where in a worker process an error was raised."""


@dataclass
class _Failure:
    """An exception as a value. The DataLoader would raise a new one, with a traceback for its message."""

    error: Exception
    cause: BaseException | None
    report: str

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        cause = error.__cause__ and _copy(error.__cause__)
        return cls(_copy(error), cause, "\n" + "".join(traceback.format_exception(error)))


class _Rebuilt:
    """Pickles an exception without calling its constructor, whose arguments need not be its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args, vars(self._error))


def _rebuild(cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(attributes)
    return error


def _copy(error: BaseException) -> Any:
    for form in (error, _Rebuilt(error)):
        try:
            if str(pickle.loads(pickle.dumps(form))) == str(error):
                return form
        except Exception:
            continue
    return ProcessorError("".join(traceback.format_exception_only(error)).strip())


def _raised(result: Loaded | _Failure) -> Loaded:
    if isinstance(result, Loaded):
        return result
    (result.cause or result.error).__cause__ = WorkerTraceback(result.report)
    raise result.error from (result.cause or result.error.__cause__)


class _Snapshot(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return tuple, ((id(value), value._version),)
        return NotImplemented


class _Digest:
    def __init__(self) -> None:
        self.hash, self._size = xxh3_64(), 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MOST_SNAPSHOT_BYTES:
            raise OverflowError
        self.hash.update(data)


def _snapshot(job: Job) -> int | None:
    """A hash of the dataset's state, to tell whether the workers' copies are stale. None if it is costly to tell."""
    digest = _Digest()
    try:
        _Snapshot(digest, pickle.HIGHEST_PROTOCOL).dump(job)
    except Exception:
        return None
    return digest.hash.intdigest()
