"""Opening a video or audio file, and naming what is wrong with one."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_128_digest

from mmproc.core.deferred import Deferred, file_key
from mmproc.core.errors import BadSample
from mmproc.core.plugins import import_extra
from mmproc.core.remote.paths import RemotePath
from mmproc.core.storage import storage

# FFmpeg also reads playlists, which would make it open whatever files and URLs they name.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,mxf,yuv4mpegpipe,h264,hevc,"
    "wav,w64,flac,mp3,aac,aiff,au,caf,amr,nistsphere"
)


def pyav() -> Any:
    """The library, or an error with the command that installs it."""
    return import_extra("av", "media", "A field of video or audio")


@dataclass
class MediaFile(Deferred):
    """A path or the bytes of a file that has not been decoded yet."""

    source: str | bytes | RemotePath
    kind = "clip"

    def __str__(self) -> str:
        return f"of {len(self.source):,} bytes" if isinstance(self.source, bytes) else str(self.source)

    def _key_with(self, *settings: Any) -> bytes | None:
        key = xxh3_128_digest(self.source) if isinstance(self.source, bytes) else file_key(self.source)
        return key and xxh3_128_digest(key + repr((self.kind, settings)).encode())

    def fault(self, cause: str, kind: str = "damaged") -> BadSample:
        return BadSample(f"cannot decode the {self.kind} {self}: {cause}", f"{kind} {self.kind}")

    @contextmanager
    def track(self, max_seconds: int) -> Iterator[tuple[Any, Any]]:
        """The open container, and its first track of this kind."""
        av = pyav()
        try:
            with io.BytesIO(self.source) if isinstance(self.source, bytes) else storage.open(self.source) as file:
                if not file.read(1):
                    raise self.fault("the file is empty")
                file.seek(0)
                options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
                with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
                    # A cover picture counts as a video track.
                    tracks = [each for each in getattr(container.streams, self.kind) if not each.disposition & 0x400]
                    if not container.streams:
                        raise self.fault("it has no tracks at all, and may be cut short")
                    if not tracks:
                        raise self.fault(f"it has no {self.kind} track", "unusable")
                    if tracks[0].codec_context is None:
                        raise self.fault("FFmpeg has no decoder for its codec")
                    if (container.duration or 0) > max_seconds * av.time_base:
                        raise self.too_long(max_seconds)
                    tracks[0].codec_context.thread_count = 1  # The loader's workers use the cores.
                    yield container, tracks[0]
        except av.FFmpegError as error:
            raise self.fault(f"it is damaged, or in no known format ({error.strerror})") from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # The process is out of resources, which is not the file's fault.
            raise self.fault(str(error.strerror), "missing") from None

    def too_long(self, max_seconds: int) -> BadSample:
        return self.fault(f"it is longer than the limit of {max_seconds // 60} minutes", "oversized")
