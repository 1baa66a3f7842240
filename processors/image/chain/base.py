"""The base of the processors that run a list of steps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest

from mmproc.core.errors import DataError
from mmproc.core.iteration import leaves
from mmproc.core.processor import KEEP, BaseProcessor, Columns, keys_read
from mmproc.core.processor.traits import Reads
from mmproc.core.rng import SampleRng
from mmproc.processors.image.values import pictures_in

if TYPE_CHECKING:
    from .plan import Plan


class Chain(BaseProcessor):
    """Runs the `plan` of its `transforms` on one value, which is bare or under `key`."""

    key = "image"
    transforms: list[Any]
    plan: "Plan"
    takes_files = True
    is_preset = False
    """Its steps are fixed by its class, so inside another chain they can fuse with their neighbours."""

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        self.plan.follow(self.transforms)
        return self.plan.deterministic

    @property
    def thread_safe(self) -> bool:  # type: ignore[override]
        return self.plan.thread_safe

    @property
    def reads(self) -> Reads:  # type: ignore[override]
        """The keys of the image and of any boxes, masks and labels. Without those, a list of `images` will do."""
        if self.plan.targets:
            return (self.key, *self.plan.targets.keys.values())
        return (("image", "images") if self.key == "image" else self.key,)

    @property
    def writes(self) -> tuple[str, ...]:  # type: ignore[override]
        """It returns those of these keys that it has read."""
        return tuple(leaves(self.reads))

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        self.plan.follow(self.transforms)
        if isinstance(item, Mapping):
            if (keys := keys_read(self.reads, item)) == ["images"]:
                images = self._run_on_list(item["images"], None)
                return None if images is None else {**item, "images": images}
            result = self.plan.run_one({key: item[key] for key in keys})
            return None if result is None else {**item, **result}
        if self.plan.targets:
            raise DataError(f"this chain needs a dict with {', '.join(self.writes)}, not a bare image")
        result = self.plan.run_one({self.key: item})
        return None if result is None else result[self.key]

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        self.plan.follow(self.transforms)
        if (keys := keys_read(self.reads, columns)) != ["images"]:
            return self.plan.run_batch({key: columns[key] for key in keys}, columns.seeds)
        lists = [
            self._run_on_list(own, columns.seeds[n] if columns.seeds else None)
            for n, own in enumerate(columns["images"])
        ]
        return {"images": lists, KEEP: [images is not None for images in lists]}

    def _run_on_list(self, images: Any, seed: int | None) -> list[Any] | None:
        """Each picture has random numbers of its own. If a step drops one, the sample is dropped."""
        from mmproc.processors.image.fused.output import materialized  # Numba takes a second to load.

        results, rng = [], SampleRng()
        for position, image in enumerate(pictures_in(images)):
            own_seed = None if seed is None else xxh3_64_intdigest(b"%d" % position, seed)
            if (result := self.plan.run_seeded({self.key: image}, rng, own_seed)) is None:
                return None
            results.append(materialized(result[self.key]))
        return results
