"""torchvision transforms and registered processors in one chain."""

from typing import Any, Literal

from mmproc.core.errors import ConfigError, config_path
from mmproc.core.processor import param, registry
from mmproc.processors.image.chain.base import Chain


@registry.register_processor("torchvision_transforms")
class TorchvisionTransforms(Chain):
    """Runs a list of torchvision transforms and registered processors on `image`.

    A dict gives a dict, and a bare image gives a bare result. The image may be a PIL image, a tensor, an array or a
    file.

    Example:
        >>> crop = {"type": "CenterCrop", "params": {"size": 224}}
        >>> transforms = TorchvisionTransforms(transforms=[crop, "ToTensor"])
        >>> transforms({"image": "demo/images/0000.jpg"})["image"].shape
        torch.Size([3, 224, 224])
        >>> print(transforms.plan)
        fused: CenterCrop, ToTensor
    """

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
        from mmproc.processors.image.chain.builder import StepBuilder
        from mmproc.processors.image.chain.plan import Plan
        from mmproc.processors.image.chain.targets import Targets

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
