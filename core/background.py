"""Keeping a background thread away from the global generators, which it shares with the trainer's thread."""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NoReturn, TypeVar

import torch

from mmproc.core.failures import Failure, unless_failed

Value = TypeVar("Value")


def in_background() -> bool:
    """Whether this is not the main thread, and its work could move to a forked process."""
    return threading.current_thread() is not threading.main_thread() and hasattr(os, "fork")


def isolated(items: Iterator[Value]) -> Iterator[Value]:
    """The items of an iterator, which runs in a forked child and so has global generators of its own."""
    ours, theirs = Pipe(duplex=False)
    if not (child := os.fork()):
        ours.close()
        _send_all(items, theirs)
    theirs.close()
    try:
        while message := unless_failed(pickle.loads(ours.recv_bytes())):
            yield message[0]
    except EOFError:
        raise RuntimeError(f"the process that worked for this thread (pid {child}) exited unexpectedly") from None
    finally:
        ours.close()
        with suppress(ChildProcessError):  # This is a fork of the process that started it.
            if not os.waitpid(child, os.WNOHANG)[0]:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def call_isolated(function: Callable[..., Value], *args: Any) -> Value:
    """Call a `function` that seeds the global generators. For a background thread, a forked child does."""
    return next(isolated(function(*args) for _ in range(1))) if in_background() else function(*args)


def _send_all(items: Iterator[Any], pipe: Any) -> NoReturn:
    try:
        torch.set_num_threads(1)  # The parent's OpenMP threads are not there.
        exit_with_parent()
        for item in items:
            pipe.send_bytes(pickle.dumps([item]))
        pipe.send_bytes(pickle.dumps([]))
    except Exception as error:
        pipe.send_bytes(pickle.dumps(Failure.of(error)))
    finally:
        os._exit(0)


def exit_with_parent(is_alive: Callable[[], bool] = lambda: True) -> None:
    """End this process soon after its parent, or once `is_alive` is false, whatever it is doing then."""

    def watch(parent: int) -> None:
        while os.getppid() == parent and is_alive():
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
