"""Single requests to a store, with a time limit, and with each library's failures sorted into a few kinds.

fsspec's own files do not do for the web: they report a server that is down as a missing file, and do not check that a
range was honoured or that the file is still the same.
"""

import errno
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from threading import Lock, Thread
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from mmproc.core.errors import BadSample, ConfigError, MMProcError, StoreError, suggest
from mmproc.core.iteration import leaves
from mmproc.core.plugins import import_extra
from .paths import RemotePath

Value = TypeVar("Value")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_LISTING_TIMEOUTS = 20
"""A listing is many requests in one call."""
_PACKAGES = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_EXTRAS = {"aiohttp": "http", "s3fs": "s3", "gcsfs": "gcs"}


class About(NamedTuple):
    """A file's `size`, which is -1 if the store does not say, and a `version`, which is empty if it gives none."""

    size: int
    version: str


class _Reply(Exception):
    def __init__(self, status: int, pause: float = 0.0) -> None:
        phrase = next((each.phrase for each in HTTPStatus if each == status), "")
        super().__init__(f"the server answers {status} {phrase}")
        self.status, self.pause = status, pause


def in_thread(function: Callable[[], Value]) -> Future[Value]:
    """Start `function` in a thread that does not keep the program from ending."""
    future = Future[Value]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name="mmproc-remote", daemon=True).start()
    return future


def retried(path: RemotePath, attempt: Callable[[], Value]) -> Value:
    """The result of `attempt`, which is repeated after a pause if the store or the connection fails.

    A missing file raises FileNotFoundError. Other failures raise a StoreError, which nothing takes for a bad sample,
    unless the file is on one of the countless hosts that only a star allows.
    """
    access = path.access
    if path.is_from_record and not access.allows(path.url):
        raise _not_allowed(f"the record names {path}")
    is_any_host = path.is_from_record and not access.names(path.url)
    tries = 1 + (min(access.retries, 1) if is_any_host else access.retries)
    for number in range(1, tries + 1):
        try:
            return attempt()
        except (MMProcError, MemoryError):
            raise
        except Exception as error:
            status, pause, cause = _status_of(error), getattr(error, "pause", 0.0), _cause_of(error, path)
        if status in (404, 410):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if status < 500 and status not in (408, 425, 429):
            break
        if number < tries:
            time.sleep(min(max(_FIRST_PAUSE * 2 ** (number - 1), pause), _LONGEST_PAUSE))
    if is_any_host:
        raise BadSample(f"cannot fetch {path}: {cause}", "unreachable host")
    if status in (401, 403):
        raise StoreError(f"the store refuses access to {path}: {cause}. Check the credentials in `storage_options`.")
    raise StoreError(f"cannot reach {path}{f' in {number} tries' * (number > 1)}: {cause}")


def _not_allowed(what: str) -> BadSample:
    advice = "If you trust it, add its folder or host to `remote: {allow: [...]}`."
    return BadSample(f"{what}, which is under no folder or host that the config allows. {advice}", "URL not allowed")


def _status_of(error: Exception) -> int:
    """The HTTP status that the failure amounts to."""
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        # Some libraries say so of any failure, and keep the real one as the cause.
        return 503 if isinstance(error.__cause__, ConnectionError | TimeoutError) else 404
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return 403
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int) and status >= 400:
        return status
    return 400 if isinstance(error, TypeError | ValueError | NotImplementedError) else 503


def _cause_of(error: Exception, path: RemotePath) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer for {path.access.timeout:g} s (`remote.timeout`)"
    cause = str(error) if isinstance(error, _Reply) else f"{type(error).__name__}: {error}"
    for secret in (*leaves(dict(path.access.options)), path.url.partition("?")[2]):
        if isinstance(secret, str) and len(secret) > 3:
            cause = cause.replace(secret, "…")
    return cause


_file_systems: dict[Any, Any] = {}
_locks: dict[int, Lock] = {}


def process_lock() -> Lock:
    """A lock that a forked child does not inherit."""
    return _locks.setdefault(os.getpid(), Lock())


def _file_system(path: RemotePath) -> Any:
    """One for each process and store. A forked child must neither use its parent's nor close it."""
    start, _, rest = path.url.partition("://")
    options = path.access.options_for(path.url)
    key = os.getpid(), start, "" if path.is_web else rest.partition("/")[0], repr(options)
    with process_lock():
        if key not in _file_systems:
            _file_systems[key] = _connect(path, start.lower().split("::"), options)
    return _file_systems[key]


def _connect(path: RemotePath, schemes: list[str], options: dict[str, Any]) -> Any:
    import fsspec

    for scheme in schemes:
        if scheme not in (known := fsspec.available_protocols()):
            raise ConfigError(f"{path} has the unknown scheme {scheme!r}.{suggest(scheme, known)}")
        if package := _PACKAGES.get(scheme):
            import_extra(package, _EXTRAS[package], str(path))
    try:
        if path.is_web:  # `encoded` keeps a signed query exactly as it is.
            return fsspec.filesystem("http", **options | {"encoded": True, "skip_instance_cache": True})
        return fsspec.url_to_fs(path.url, **options | {"skip_instance_cache": True})[0]
    except Exception as error:
        raise ConfigError(f"cannot open {path}: {_cause_of(error, path)}") from None


def call(path: RemotePath, method: str, *args: Any, patience: float = 1, **kwargs: Any) -> Any:
    """Call a `method` of the file system on `path`. One that takes too long is left behind."""

    def run() -> Any:
        system = _file_system(path)
        system.invalidate_cache()
        return getattr(system, method)(system._strip_protocol(path.url.rpartition("::")[2]), *args, **kwargs)

    return in_thread(run).result(path.access.timeout * patience)


def upload(source: str, path: RemotePath, patience: float) -> None:
    """One try at storing the local file `source`."""

    def run() -> None:
        system = _file_system(path)
        target = system._strip_protocol(path.url.rpartition("::")[2])
        if not system.async_impl:  # An object store has no folders, and would take this for making a bucket.
            system.makedirs(target.rpartition("/")[0], exist_ok=True)
        system.put_file(source, target)

    in_thread(run).result(path.access.timeout * patience)


def _request_options(path: RemotePath) -> dict[str, Any]:
    """For aiohttp. Its middleware sees each request, and so each redirect before it is followed."""
    import aiohttp

    access, own = path.access, path.access.options_for(path.url)
    private = [*own.get("headers", ()), *own.get("client_kwargs", {}).get("headers", ())]

    async def guard(request: Any, send: Any) -> Any:
        if path.is_from_record and not access.allows(str(request.url)):
            raise _not_allowed(f"{path} redirects to {request.url.with_query(None).with_user(None)}")
        if request.url.origin() != type(request.url)(path.url).origin():
            for name in private:
                request.headers.popall(name, None)
        response = await send(request)
        if response.status >= 400:
            response.release()
            pause = response.headers.get("Retry-After", "")
            raise _Reply(response.status, float(pause) if pause.isdecimal() else 0.0)
        return response

    timeout = aiohttp.ClientTimeout(connect=access.timeout, sock_read=access.timeout)
    return {"middlewares": (guard,), "timeout": timeout, "read_bufsize": 1 << 21}


def _encoded(url: str) -> str:
    return quote(url, safe="%/:=&?~#+!$,;'@()*[]")


class WebResponse:
    """A request for the file from `start` on, or for its first `count` bytes. A server may send all of it instead."""

    def __init__(self, path: RemotePath, start: int = 0, count: int | None = None) -> None:
        system = _file_system(path)
        from fsspec.asyn import sync
        from fsspec.implementations.http import HTTPStreamFile

        options = system.kwargs | _request_options(path)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if start or count:
            options["headers"]["Range"] = f"bytes={start}-{start + count - 1 if count else ''}"
        session = sync(system.loop, system.set_session)
        self._file = HTTPStreamFile(system, _encoded(path.url), loop=system.loop, session=session, **options)
        headers, self._process = self._file.r.headers, os.getpid()
        part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
        size = int(part[2] if part else -1 if "Content-Encoding" in headers else headers.get("Content-Length", -1))
        self.start = int(part[1]) if part else 0
        self.about = About(size, headers.get("ETag") or headers.get("Last-Modified", ""))

    def read(self, count: int) -> bytes:
        """Up to `count` bytes, as soon as there are any."""
        return bytes(self._file.read(count))

    def close(self) -> None:
        if self._process == os.getpid():
            self._file.close()


def about(path: RemotePath) -> About:
    """One try at a file's size and version. A folder counts as missing."""
    if not path.is_web:
        info = call(path, "info")
        if info["type"] == "directory":
            raise IsADirectoryError
        keys = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime", "created")
        return About(info["size"], str(next((info[key] for key in keys if info.get(key)), "")))
    try:
        response = WebResponse(path, 0, 1)  # Not HEAD, for which a signed URL does not hold.
    except _Reply as reply:
        if reply.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return About(0, "")
        raise
    with suppress(Exception):
        response.read(1)  # The connection can then serve again.
    response.close()
    return response.about


def listing(path: RemotePath) -> dict[str, bool]:
    """One try at the names in a folder, and whether each is a folder itself. On the web, those are a page's links."""
    if not path.is_web:
        own = _file_system(path)._strip_protocol(path.url.rpartition("::")[2]).rstrip("/")
        found = [
            each
            for each in call(path, "ls", detail=True, patience=_LISTING_TIMEOUTS)
            if each["name"].rstrip("/") != own
        ]
        return {each["name"].rstrip("/").rpartition("/")[2]: each["type"] == "directory" for each in found}
    folder = _encoded(path.url.partition("?")[0].rstrip("/") + "/")
    system = _file_system(path)
    from fsspec.asyn import sync

    links = sync(system.loop, partial(system._ls, folder, detail=False, **_request_options(path)))
    names = [link.removeprefix(folder).removeprefix("./") for link in links if link.startswith(folder)]
    return {
        unquote(name.rstrip("/")): name.endswith("/") for name in names if re.fullmatch(r"(?!\.\.?/?$)[^/?#]+/?", name)
    }
