"""Whether the values that reach a normalising step lie in the range that its mean and std are meant for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

from mmproc.core.chunk import Column, entries
from mmproc.core.pipeline import Stage

_SAMPLES_PER_BATCH = 8
_VALUES_PER_SAMPLE = 2048


@dataclass(frozen=True)
class Normalised:
    """What went into one normalising step, worked back from a part of its results."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    count: int = 0
    far_out: int = 0
    highest: float = -float("inf")

    @property
    def top(self) -> int:
        """The end of the range that the step is meant for."""
        return 255 if max(self.mean) + max(self.std) > 5 else 1

    def of(self, column: Column) -> "Normalised":
        """The same step, with the values of its result `column`."""
        tensors = [each.flatten() for each in entries(column)[:_SAMPLES_PER_BATCH] if isinstance(each, torch.Tensor)]
        if not (parts := [each[:: len(each) // _VALUES_PER_SAMPLE | 1].float() for each in tensors if len(each)]):
            return self
        results = torch.cat(parts)
        given = results * fmean(self.std) + fmean(self.mean)
        far_out = ((given / self.top - 0.5).abs() > 1) & (results.abs() > 3)
        return replace(self, count=len(given), far_out=int(far_out.sum()), highest=float(given.max()))

    def merge(self, other: "Normalised") -> "Normalised":
        count, far_out = self.count + other.count, self.far_out + other.far_out
        return replace(self, count=count, far_out=far_out, highest=max(self.highest, other.highest))

    def fault(self) -> str | None:
        """The end of a sentence about its field, if the values are far from the range."""
        start = f"is normalised with {self}, which suit values from 0 to {self.top}, but"
        if self.far_out > self.count / 10:
            return (
                f"{start} {self.far_out / self.count:.0%} of its values lie far outside that range. Scale them first, "
                "as ToTensor does, and normalise only once."
            )
        if self.count and self.highest < (fmean(self.mean) + fmean(self.std)) / 4:
            advice = "Divide the mean and the std by 255." if self.top > 1 else "Are they scaled down twice?"
            return f"{start} all its values lie at the very bottom of that range. {advice}"
        return None

    def __str__(self) -> str:
        return f"the mean {list(self.mean)} and the std {list(self.std)}"


def normalised_by(stage: Stage) -> Iterator[tuple[str, Normalised]]:
    """The sample's keys that the stage normalises as pictures, each with the last step that does."""
    steps = getattr(stage.processor, "transforms", None)
    chains = steps if isinstance(steps, dict) else dict.fromkeys(("image", "video"), stage.processor)
    for key, chain in chains.items() if stage.is_built_in else ():
        found = list(_normalisers(chain))
        # A mean below zero is that of a spectrogram or of features, whose range is not known.
        if found and min(found[-1].mean) >= 0 and (target := stage.target(key)):
            yield target, found[-1]


def _normalisers(step: Any) -> Iterator[Normalised]:
    settings = getattr(step, "params", step)
    if isinstance(step, list | tuple):
        yield from (found for part in step for found in _normalisers(part))
    elif parts := getattr(step, "transforms", None) or getattr(step, "branches", None):
        yield from _normalisers(parts)
    elif inner := getattr(step, "processor", None) or getattr(step, "step", None):
        yield from _normalisers(inner)
    elif "Normalize" in type(step).__name__ and hasattr(settings, "mean") and not hasattr(step, "max_pixel_value"):
        mean, std = (
            torch.as_tensor(each, dtype=torch.float64).flatten().tolist() for each in (settings.mean, settings.std)
        )
        yield Normalised(tuple(mean), tuple(std))
