"""A recording as float32 [channels, samples]."""

from dataclasses import dataclass

import numpy as np
import torch

from .files import MediaFile, pyav

MAX_SECONDS = 3600
MAX_VALUES = 1 << 29
_MAX_MISSING_SECONDS = 0.5


@dataclass
class AudioFile(MediaFile):
    """Resampled to `sample_rate`, unless that is None."""

    sample_rate: int | None = None
    kind = "audio"

    def content_key(self) -> bytes | None:
        return self._key_with(self.sample_rate)

    def resolve(self) -> torch.Tensor:
        return self.decode()[0]

    def decode(self) -> tuple[torch.Tensor, int]:
        """The samples, and how many of them make a second."""
        with self.track(MAX_SECONDS) as (container, track):
            rate, parts, count = self.sample_rate or track.rate, [], 0
            resampler = pyav().AudioResampler("fltp", rate=rate)
            for frame in container.decode(track):
                parts += [each.to_ndarray() for each in resampler.resample(frame)]
                count += frame.samples
                # A header may not state the length, or state it wrongly.
                if count > MAX_SECONDS * frame.rate or count * rate // frame.rate * track.channels > MAX_VALUES:
                    raise self.too_long(int(count / frame.rate))
            parts += [each.to_ndarray() for each in resampler.resample(None)] if count else []
            if not parts:
                raise self.fault("it has no samples")
            samples = torch.from_numpy(np.concatenate(parts, axis=1))
            # The length of a bare MP3 or AAC stream is only estimated.
            stated = 0 if container.format.name in ("mp3", "aac") else float((track.duration or 0) * track.time_base)
            if samples.shape[1] / rate < stated - _MAX_MISSING_SECONDS:
                raise self.fault(f"it is cut short, at {samples.shape[1] / rate:.1f} of its {stated:.1f} s")
        return samples, rate
