"""A few frames that are spread over a clip in time, as uint8 [frames, 3, height, width].

The packets are read first, which costs little. That tells which of them hold the frames, and which of the others those
need: the ones from the keyframe before on, apart from those that no frame refers to.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch

from .files import MediaFile, pyav

MAX_SECONDS = 6 * 3600
MAX_FRAME_PIXELS = 8192 * 4320
MAX_PIXELS = 1 << 29
"""Of all the chosen frames together."""
_MAX_MISSING_SECONDS = 1.0
_SECONDS_WORTH_A_SEEK = 5


class _NeedsEveryFrame(Exception):
    """The packets do not tell when their frames are shown, as in some AVI files."""


@dataclass
class VideoFile(MediaFile):
    """The clip is cut into `frames` equal spans. It gives the middle frame of each, or with a `seed`, any."""

    frames: int = 8
    seed: int | None = None
    kind = "video"

    def content_key(self) -> bytes | None:
        return self._key_with(self.frames) if self.seed is None else None

    def resolve(self) -> torch.Tensor:
        rng = Random(self.seed)
        places = [(n + (0.5 if self.seed is None else rng.random())) / self.frames for n in range(self.frames)]
        try:
            with self.track(MAX_SECONDS) as (container, track):
                self._check_size(track.width, track.height)
                return self._stacked(self._planned(container, track, places))
        except _NeedsEveryFrame:
            with self.track(MAX_SECONDS) as (container, track):
                count = sum(packet.size > 0 for packet in container.demux(track))
            with self.track(MAX_SECONDS) as (container, track):
                return self._stacked(self._by_number(container.decode(track), [int(each * count) for each in places]))

    def _check_size(self, width: int, height: int) -> None:
        if width * height > min(MAX_FRAME_PIXELS, MAX_PIXELS // self.frames):
            limits = f"{MAX_FRAME_PIXELS:,} pixels in a frame and {MAX_PIXELS:,} in all"
            raise self.fault(f"{self.frames} frames of {width}×{height} are past the limits of {limits}", "oversized")

    def _stacked(self, frames: Iterator[Any]) -> torch.Tensor:
        # PyAV's shared converter may have threads from a user's own calls, on which a forked worker would hang.
        converter = pyav().video.reformatter.VideoReformatter()
        clip: Any = None
        for number, frame in enumerate(frames):
            if frame.is_corrupt:
                raise self.fault(f"its frame at {frame.time or 0:.1f} s is damaged")
            if clip is None:
                self._check_size(frame.width, frame.height)
                size, matrix = {"width": frame.width, "height": frame.height}, frame.side_data.get("DISPLAYMATRIX")
            converted = converter.reformat(frame, format="rgb24", threads=1, **size)
            pixels = _as_shown(converted.to_ndarray(), matrix).transpose(2, 0, 1)
            clip = np.empty((self.frames, *pixels.shape), np.uint8) if clip is None else clip
            clip[number] = pixels
        return torch.from_numpy(clip)

    def _by_number(self, frames: Iterator[Any], numbers: list[int]) -> Iterator[Any]:
        frame, shown = None, -1
        for number in numbers:
            while shown < number and (following := next(frames, None)) is not None:
                frame, shown = following, shown + 1
            if frame is None:
                raise self.fault("it has no frames")
            yield frame

    def _planned(self, container: Any, track: Any, places: list[float]) -> Iterator[Any]:
        start = track.start_time or 0
        duration = max(track.duration or 0, self._end(container, track) - start)
        for packets, wanted in self._runs(container, track, [start + int(each * duration) for each in places]):
            yield from _decoded(track.codec_context, packets, wanted)

    def _end(self, container: Any, track: Any) -> int:
        """When the last frame ends. A header may only estimate that, or give the length of a longer sound."""
        ends: dict[Any, int] = {}
        for seeks in (True, False):
            try:
                container.seek((container.duration or 0) * seeks)
            except pyav().FFmpegError:  # A bare stream has no timestamps.
                raise _NeedsEveryFrame from None
            for packet in container.demux():
                if packet.pts is not None:
                    ends[packet.stream] = max(ends.get(packet.stream, 0), packet.pts + (packet.duration or 0))
            if track in ends:
                break
        if track not in ends:
            raise _NeedsEveryFrame
        self._require_length(
            max(float(end * each.time_base) for each, end in ends.items()), (container.duration or 0) / 1e6
        )
        container.seek(0)
        return ends[track]

    def _require_length(self, found: float, stated: float) -> None:
        if found < stated - _MAX_MISSING_SECONDS:
            raise self.fault(f"it is cut short, at {found:.1f} of its {stated:.1f} s")

    def _runs(self, container: Any, track: Any, times: list[int]) -> Iterator[tuple[list[Any], list[int]]]:
        """Packets from a keyframe on, each time with the timestamps of the frames that are shown at some of `times`."""
        packets, second = container.demux(track), int(1 / track.time_base)
        held: list[Any] = []
        wanted: list[int] = []
        for time in times:
            if _is_worth_seeking(
                track, _decoded_at(held[-1]) if held else track.start_time or 0, time - second, second
            ):
                yield held, wanted
                container.seek(time - second, stream=track)
                packets, held, wanted = container.demux(track), [], []
            while True:
                # A frame is never shown before it is decoded, so no later packet can hold one for this time.
                is_past = bool(held) and (held[-1].dts if held[-1].dts is not None else time) > time
                packet = None if is_past else next((each for each in packets if each.size), None)
                if packet is not None:
                    if packet.pts is None:
                        raise _NeedsEveryFrame
                    held.append(packet)
                if packet is None or packet.is_keyframe:
                    key = max((n for n, each in enumerate(held) if each.is_keyframe and each.pts <= time), default=0)
                    if key:
                        yield held, wanted
                        held, wanted = held[key:], []
                if packet is None:
                    break
            if not (held and held[0].is_keyframe and held[0].pts <= time):
                raise _NeedsEveryFrame
            if not is_past and track.duration:
                end = max(each.pts + (each.duration or 0) for each in held) - (track.start_time or 0)
                self._require_length(end / second, track.duration / second)
            wanted.append(max(each.pts for each in held if each.pts <= time))
        yield held, wanted


def _as_shown(pixels: np.ndarray, matrix: Any) -> np.ndarray:
    """Turned and mirrored as the display matrix says. It takes (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
    pixels, across, down = (pixels, a, d) if abs(a) >= abs(b) else (pixels.swapaxes(0, 1), c, b)
    return pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]


def _decoded_at(packet: Any) -> int:
    return int(packet.pts if packet.dts is None else packet.dts)


def _is_worth_seeking(track: Any, now: int, time: int, second: int) -> bool:
    """Whether a keyframe lies well after `now`, and not after `time`. Without an index, whether one is likely to."""
    index = track.index_entries
    if len(index) and index[len(index) - 1].timestamp >= time:
        key = index.search_timestamp(time)
        return bool(key >= 0 and index[key].timestamp > now + second)
    return time > now + _SECONDS_WORTH_A_SEEK * second


def _decoded(codec: Any, packets: list[Any], wanted: list[int]) -> list[Any]:
    if not wanted:
        return []
    last = max(number for number, packet in enumerate(packets) if packet.pts in wanted)
    frames = {}
    for packet in [*packets[: last + 1], None]:
        codec.skip_frame = "DEFAULT" if packet is None or packet.pts in wanted else "NONREF"
        frames.update({frame.pts: frame for frame in codec.decode(packet) if frame.pts in wanted})
    codec.flush_buffers()
    if frames.keys() != set(wanted):
        raise _NeedsEveryFrame
    return [frames[time] for time in wanted]
