"""The base of the processors that run a list of steps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mmproc.core.errors import DataError
from mmproc.core.processor import BaseProcessor, Columns, keys_read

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
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        """The keys of the image and of any boxes, masks and labels. It writes the same keys."""
        return (self.key, *(self.plan.targets.keys.values() if self.plan.targets else ()))

    writes = reads

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        self.plan.follow(self.transforms)
        if isinstance(item, Mapping):
            result = self.plan.run_one({key: item[key] for key in keys_read(self.reads, item)})
            return None if result is None else {**item, **result}
        if self.plan.targets:
            raise DataError(f"this chain needs a dict with {', '.join(self.reads)}, not a bare image")
        result = self.plan.run_one({self.key: item})
        return None if result is None else result[self.key]

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        self.plan.follow(self.transforms)
        return self.plan.run_batch({key: columns[key] for key in self.reads}, columns.seeds)
