"""torchvision transforms and registered processors in one chain."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ...core.errors import ConfigError, DataError, config_path
from ...core.params import param
from ...core.processor import BaseProcessor, Columns, keys_read
from ...core.registry import registry

if TYPE_CHECKING:
    from .plan import Plan


class Chain(BaseProcessor):
    """Runs the `plan` of its `transforms` on one value, which is bare or under `key`."""

    key = "image"
    transforms: list[Any]
    plan: "Plan"
    takes_files = True
    worth_caching = False  # Its pixels are cached instead, as uint8.

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        return self.plan.deterministic

    @property
    def thread_safe(self) -> bool:  # type: ignore[override]
        return self.plan.thread_safe

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.key, *(self.plan.targets.keys.values() if self.plan.targets else ()))

    writes = reads

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(item, Mapping):
            result = self.plan.run_one({key: item[key] for key in keys_read(self.reads, item)})
            return None if result is None else {**item, **result}
        if self.plan.targets:
            raise DataError(f"this chain needs a dict with {', '.join(self.reads)}, not a bare image")
        result = self.plan.run_one({self.key: item})
        return None if result is None else result[self.key]

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        return self.plan.run_batch({key: columns[key] for key in self.reads}, columns.seeds)


@registry.register_processor("torchvision_transforms")
class TorchvisionTransforms(Chain):
    """Runs a list of steps on `image`. A dict gives a dict, and a bare image gives a bare result."""

    @dataclass
    class Params:
        transforms: list[Any] | dict[str, Any] | str = param("The steps: names, or `{type, params}`.")
        fuse: bool = param("Run the steps that are known as one pass. False runs torchvision's own code.", True)
        reduced_decode: bool = param("Decode large JPEGs at 1/2, 1/4 or 1/8 scale. Faster, but not exact.", False)
        boxes: str | None = param("The key of [n, 4] boxes to move along with the image.", None)
        box_format: Literal["xyxy", "xywh", "cxcywh"] = param("How those boxes are written.", "xyxy")
        masks: str | None = param("The key of [..., height, width] masks to move along with the image.", None)
        labels: str | None = param("The key of the boxes' labels, for steps that remove boxes.", None)

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # Imported here because torchvision and the kernels take a second or two to load.
        from .plan import Plan
        from .steps import StepBuilder
        from .targets import Targets

        params = self.params
        keys = {role: key for role in ("boxes", "masks", "labels") if (key := getattr(params, role))}
        targets = Targets(keys, params.box_format) if keys else None
        fuse = params.fuse and not targets
        if params.reduced_decode and not fuse:
            raise ConfigError(
                "needs the fused pass, so it cannot go with `fuse: false`, boxes or masks", "reduced_decode"
            )
        with config_path("transforms"):
            self.transforms = StepBuilder(self.data_dir, self.training, bool(targets)).build_all(params.transforms)
            self.plan = Plan(self.transforms, fuse, params.reduced_decode, targets)
