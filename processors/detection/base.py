"""The base class of the detection processors."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mmproc.core.processor import BaseProcessor, Columns, Reads
from mmproc.core.rng import seed_global_rngs

if TYPE_CHECKING:
    from .sample import DetectionSample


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
        from .sample import DetectionSample

        self._sample_type = DetectionSample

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
                seed_global_rngs(seed)
            sample = self._sample_type(image, target, seed if self.thread_safe else None)
            self._apply_to_sample(sample, columns, position)
            images.append(sample.image())
            targets.append(sample.target)
        return {key: images, "target": targets} if "target" in columns else {key: images}

    def _image_key(self, columns: Columns) -> str:
        return "image"

    def _apply_to_sample(self, sample: "DetectionSample", columns: Columns, position: int) -> None:
        self.apply(sample)
