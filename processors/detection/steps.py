"""The base class of the detection processors, and the single steps."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mmproc.core.errors import ConfigError
from mmproc.core.processor import BaseProcessor, Columns, Reads, param, registry
from mmproc.core.rng import seed_rngs
from mmproc.processors.arrays import MeanStd

if TYPE_CHECKING:
    from .sample import DetectionSample
if TYPE_CHECKING:
    from .sample import DetectionSample

Sizes = list[int | tuple[int, int]]


class DetectionStep(BaseProcessor):
    """A step on an image and its target. It takes and returns either the pair (image, target) or a dict."""

    thread_safe = takes_files = moves_pixels = True
    # The second entry makes the target optional.
    reads: Reads | None = ("image", ("target", "image"))
    writes: tuple[str, ...] | None = ("image", "target")
    branches: Sequence[Sequence[Any]] = ()
    """For a step that is made of others: its lists of steps. Each sample goes through one of the lists."""

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # Imported here because torchvision and the kernels take a second or two to load.
        from .sample import DetectionSample, compile_kernels

        self._sample_type = DetectionSample
        compile_kernels()

    def apply(self, sample: "DetectionSample") -> None:
        """Apply this step to `sample`, a DetectionSample, in place."""
        raise NotImplementedError

    def __call__(self, item: Any, target: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(item, Mapping):
            return super().__call__(item)
        sample = self._sample_type(item, target)
        self.apply(sample)
        return sample.image(), sample.target

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        key = self._image_key(columns)
        images, targets = [], []
        given = zip(columns[key], columns.get("target", [None] * columns.size), strict=True)
        for position, (image, target) in enumerate(given):
            seed = columns.seeds[position] if columns.seeds else None
            if seed is not None and not self.thread_safe:
                seed_rngs(seed)
            sample = self._sample_type(image, target, seed if self.thread_safe else None)
            self._apply_to_sample(sample, columns, position)
            images.append(sample.image())
            targets.append(sample.target)
        return {key: images, "target": targets} if "target" in columns else {key: images}

    def _image_key(self, columns: Columns) -> str:
        return "image"

    def _apply_to_sample(self, sample: "DetectionSample", columns: Columns, position: int) -> None:
        self.apply(sample)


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
