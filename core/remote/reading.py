"""Reading remote files: as a stream that survives broken connections, as a local copy, and many at once."""

import io
import os
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO, Any

from xxhash import xxh3_128_digest

from mmproc.core.errors import BadSample, MissingFileError, StoreError
from . import stores
from .paths import RemotePath
from .stores import About, WebResponse, in_thread, retried

FILES_AHEAD = 4
MAX_RECORD_FILE_BYTES = 1 << 28
"""Of a picture or an array that a record names."""
_SMALLEST_BLOCK, _LARGEST_BLOCK = 1 << 17, 1 << 24
_OVERLAP = 1 << 12
_PARALLEL_REQUESTS = 16


class RemoteFile(io.RawIOBase):
    """The file at `path`, which must stay the same while it is read. `is_read_whole` saves some requests."""

    def __init__(self, path: RemotePath, is_read_whole: bool = False) -> None:
        self._path, self._about = path, About(-1, "")
        self._response: WebResponse | None = None
        self._position = self._fetched = 0
        self._tail, self._unread = b"", memoryview(b"")
        self._block, self._is_known = _LARGEST_BLOCK if is_read_whole else _SMALLEST_BLOCK, False
        retried(path, self._connect if path.is_web else lambda: self._note(stores.about(path)))

    @property
    def about(self) -> About:
        return self._about

    def readable(self) -> bool:
        return True

    seekable = readable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END and self._about.size < 0:
            raise StoreError(f"the server does not say how long {self._path} is, which this format needs")
        position = offset + (0, self._position, self._about.size)[whence]
        if 0 <= position - self._position <= len(self._unread):
            self._unread = self._unread[position - self._position :]
        else:
            self._disconnect()
            self._fetched, self._tail, self._unread, self._block = position, b"", memoryview(b""), _SMALLEST_BLOCK
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self.next_bytes(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def next_bytes(self, most: int = _LARGEST_BLOCK) -> memoryview:
        """The next bytes, without a copy. There are none at the end of the file."""
        if not self._unread and self._fetched < (self._about.size if self._about.size >= 0 else float("inf")):
            data = retried(self._path, self._from_response if self._path.is_web else self._from_range)
            self._unread, self._fetched, self._tail = memoryview(data), self._fetched + len(data), data[-_OVERLAP:]
        given, self._unread = self._unread[:most], self._unread[most:]
        self._position += len(given)
        return given

    def _note(self, about: About) -> None:
        if self._is_known and about != self._about:
            raise self._changed()
        self._about, self._is_known = about, True

    def _changed(self) -> StoreError:
        return StoreError(f"{self._path} has changed while it was being read, so its records may be mixed up")

    def _from_range(self) -> bytes:
        end = min(self._fetched + self._block, self._about.size)
        try:
            data: bytes = stores.call(self._path, "cat_file", start=self._fetched, end=end)
        finally:
            self._note(stores.about(self._path))  # Also after a failure, which a shorter file would cause.
        if not data:
            raise EOFError(f"it ends after {self._fetched:,} of its {self._about.size:,} bytes")
        self._block = min(4 * self._block, _LARGEST_BLOCK)
        return data

    def _connect(self) -> WebResponse:
        """The last bytes are read again and compared, since not every server gives its files a version."""
        start = self._fetched - len(self._tail)
        try:
            self._response = response = WebResponse(self._path, start)
        except Exception as error:
            if getattr(error, "status", None) == 416:  # The range lies past the end.
                raise self._changed() from None
            raise
        self._note(response.about)
        position, last = response.start, b""
        while position < self._fetched and (data := response.read(min(self._fetched - position, _LARGEST_BLOCK))):
            position, last = position + len(data), (last + data[-_OVERLAP:])[-_OVERLAP:]
        if position != self._fetched:
            raise EOFError(f"it ends after {position:,} bytes")
        if not last.endswith(self._tail):
            raise self._changed()
        return response

    def _from_response(self) -> bytes:
        try:
            data = (self._response or self._connect()).read(_LARGEST_BLOCK)
            if not data and self._fetched < self._about.size:
                raise EOFError(f"it ends after {self._fetched:,} of its {self._about.size:,} bytes")
        except BaseException:
            self._disconnect()
            raise
        return data

    def _disconnect(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None

    def close(self) -> None:
        self._disconnect()
        super().close()


def about(path: RemotePath) -> About:
    """The size and version of the file."""
    if path.download and path.download.file():
        return path.download.about
    return path.group.result(_about, path) if path.group else _about(path)


def _about(path: RemotePath) -> About:
    return retried(path, partial(stores.about, path))


def read(path: RemotePath) -> bytes:
    """All of a small file."""
    return path.group.result(_read, path) if path.group else _read(path)


def _read(path: RemotePath) -> bytes:
    if not (path.is_web or path.access.cache):
        return retried(path, partial(stores.call, path, "cat_file"))
    limit = MAX_RECORD_FILE_BYTES if path.is_from_record else None
    if _copy(path, copy := io.BytesIO(), limit) is None:
        raise BadSample(f"{path} is larger than the limit of {MAX_RECORD_FILE_BYTES >> 20} MiB", "file too large")
    return copy.getvalue()


def _copy(
    path: RemotePath, target: IO[bytes], limit: int | None, goes_on: Callable[[], bool] = lambda: True
) -> About | None:
    """Write the file to `target`, from the cache if that has this version. None if it is too large, or was stopped."""
    store = path.access.cache and path.access.cache.store("remote files")
    if store and (known := about(replace(path, download=None))).version and known.size > 0:
        for key in _block_keys(path, known):
            if (block := store.get(key)) is None:
                break
            target.write(block)
        else:
            return known
        target.seek(0)
        target.truncate()
    with RemoteFile(path, is_read_whole=True) as file:
        while goes_on() and max(file.tell(), file.about.size) <= (limit or float("inf")):
            if not target.write(file.next_bytes()):
                break
        else:
            return None
    if store and file.about.version and file.about.size > 0:
        target.seek(0)
        for key in _block_keys(path, file.about):
            with stores.process_lock():  # Or several downloads would each take the last room.
                store.put(key, [target.read(_LARGEST_BLOCK)])
    return file.about


def _block_keys(path: RemotePath, about: About) -> Iterator[bytes]:
    return (xxh3_128_digest(f"{path.key} {about} {at}".encode()) for at in range(0, about.size, _LARGEST_BLOCK))


class Download:
    """Copies `path` to a temporary file that has no name, in the background, unless it is larger than `limit`."""

    def __init__(self, path: RemotePath, limit: int | None = None) -> None:
        self._is_wanted, self.about = True, About(-1, "")
        self._future = in_thread(partial(self._run, path, limit))

    def _run(self, path: RemotePath, limit: int | None) -> IO[bytes] | None:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            found = _copy(path, copy, limit, lambda: self._is_wanted)
            copy.flush()
        except BaseException as error:
            copy.close()
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise StoreError(f"cannot copy {path} to {tempfile.gettempdir()}, which TMPDIR sets: {error}") from None
            raise
        if found is None:
            copy.close()
            return None
        self.about = found
        return copy

    def file(self) -> IO[bytes] | None:
        """Wait for the copy. None if the file is too large for one."""
        return self._future.result()

    def close(self) -> None:
        self._is_wanted = False
        self._future.add_done_callback(lambda done: done.exception() or (done.result() or io.BytesIO()).close())


def read_ahead(
    paths: Iterable[Any], limit: Callable[[RemotePath], int | None] = lambda _: None
) -> Generator[Any, None, None]:
    """The paths in turn. Until the next is asked for, a remote one has a local copy, and a few more are being made."""
    paths, started = iter(paths), deque[Any]()
    try:
        while True:
            for path in islice(paths, 1 + FILES_AHEAD - len(started)):
                started.append(
                    replace(path, download=Download(path, limit(path))) if isinstance(path, RemotePath) else path
                )
            if not started:
                return
            if isinstance(path := started[0], RemotePath):
                try:
                    path.download.file()
                except FileNotFoundError:
                    raise MissingFileError(f"{path} was not found") from None
            yield path
            _release(started.popleft())
    finally:
        for path in started:
            _release(path)


def _release(path: Any) -> None:
    if isinstance(path, RemotePath):
        path.download.close()
        path.download = None


class Group:
    """The files of one batch. When one is asked for, all are fetched at once, since each request takes a while."""

    def __init__(self) -> None:
        self._paths: dict[RemotePath, None] = {}
        self._results: dict[Any, dict[RemotePath, Future[Any]]] = {}

    def add(self, path: RemotePath) -> RemotePath:
        """`path`, as a member."""
        self._paths[path] = None
        return replace(path, group=self)

    def result(self, request: Callable[[RemotePath], Any], path: RemotePath) -> Any:
        if request not in self._results:
            futures = self._results[request] = {each: Future() for each in self._paths}
            waiting = deque(futures.items())
            for _ in range(min(len(futures), _PARALLEL_REQUESTS)):
                in_thread(partial(_work, request, waiting))
        return self._results[request][path].result()


def _work(request: Callable[[RemotePath], Any], waiting: deque[tuple[RemotePath, Future[Any]]]) -> None:
    failure = None
    with suppress(IndexError):
        while True:
            path, future = waiting.popleft()
            try:
                if failure:  # Each of the others would take as long to find that the store is down.
                    raise StoreError(str(failure))
                future.set_result(request(path))
            except BaseException as error:
                failure = error if isinstance(error, StoreError) else None
                future.set_exception(error)
