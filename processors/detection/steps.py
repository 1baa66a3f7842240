"""Single steps on `image` and `target`. They use Python's `random`, except that a crop's position comes from torch."""

from typing import TYPE_CHECKING

from mmproc.core.errors import ConfigError
from mmproc.core.processor import param, registry
from mmproc.processors.arrays import MeanStd
from .base import DetectionStep

if TYPE_CHECKING:
    from .sample import DetectionSample

Sizes = list[int | tuple[int, int]]


def check_sizes(sizes: Sizes, key: str) -> None:
    """Raise an error for the param `key` unless `sizes` is a non-empty list of positive sizes."""
    if not sizes or min(side for size in sizes for side in ((size,) if isinstance(size, int) else size)) < 1:
        raise ConfigError(f"must list at least one size, and only sizes above 0, got {sizes}", key)


@registry.register_processor("detection_to_tensor")
class DetectionToTensor(DetectionStep):
    """Turns `image` into float32 [channels, height, width] from 0 to 1. The values of `target` stay as they are."""

    deterministic = True
    moves_pixels = False

    def apply(self, sample: "DetectionSample") -> None:
        sample.to_tensor()


@registry.register_processor("detection_normalize")
class DetectionNormalize(DetectionStep):
    """Normalises an `image` tensor. The boxes of `target` become centre x, centre y, width and height, from 0 to 1."""

    class Params(MeanStd):
        pass

    deterministic = True
    moves_pixels = False

    def apply(self, sample: "DetectionSample") -> None:
        sample.normalize(self.params.mean, self.params.std)


@registry.register_processor("detection_random_horizontal_flip")
class DetectionRandomHorizontalFlip(DetectionStep):
    """Mirrors `image` and the boxes of `target`, or leaves both."""

    class Params:
        p: float = param("The chance of mirroring.", 0.5, minimum=0, maximum=1)

    def apply(self, sample: "DetectionSample") -> None:
        if sample.rng.python.random() < self.params.p:
            sample.mirror()


@registry.register_processor("detection_random_resize")
class DetectionRandomResize(DetectionStep):
    """Resizes `image` to one of `sizes`. In `target` it scales `boxes` and `area`, and sets `size`."""

    class Params:
        sizes: Sizes = param("To draw from. A number is the short side; a pair is an exact width and height.")
        max_size: int | None = param("The short side is lowered until the long one is about this.", None, minimum=1)

        def __post_init__(self) -> None:
            check_sizes(self.sizes, "sizes")

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        return len(self.params.sizes) == 1

    def apply(self, sample: "DetectionSample") -> None:
        sizes = self.params.sizes
        size = sizes[0] if self.deterministic else sample.rng.python.choice(sizes)
        if isinstance(size, int):
            sample.resize_short_side(size, self.params.max_size)
        else:
            sample.resize(size[1], size[0])


@registry.register_processor("detection_random_size_crop")
class DetectionRandomSizeCrop(DetectionStep):
    """Cuts a random window out of `image`. In `target` it clips the boxes, drops those outside, and sets `size`."""

    class Params:
        min_size: int = param("The least width and height, unless the image is smaller.", minimum=1)
        max_size: int = param("The greatest width and height.", minimum=1)

        def __post_init__(self) -> None:
            if self.max_size < self.min_size:
                raise ConfigError(f"must be at least `min_size`, {self.min_size}, got {self.max_size}", "max_size")

    def apply(self, sample: "DetectionSample") -> None:
        rng, (rows, columns) = sample.rng, sample.size
        width, height = (
            rng.python.randint(min(side, self.params.min_size), min(side, self.params.max_size))
            for side in (columns, rows)
        )
        is_whole = (height, width) == (rows, columns)
        top, left = (0, 0) if is_whole else (rng.torch_randint(rows - height), rng.torch_randint(columns - width))
        sample.crop(top, left, height, width)
