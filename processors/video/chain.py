"""A transform list for clips."""

from typing import Any

from mmproc.core.errors import config_path
from mmproc.core.processor import param, registry
from mmproc.processors.image.chain.base import Chain
from .clips import as_clip


@registry.register_processor("video_transforms")
class VideoTransforms(Chain):
    """Runs a list of steps on a clip, which is bare or under `video`. torchvision's steps treat all frames alike."""

    class Params:
        transforms: list[Any] | dict[str, Any] | str = param("The steps: names, or `{type, params}`.")

    key = "video"
    takes_files = False

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # Imported here because torchvision and the kernels take a second or two to load.
        from mmproc.processors.image.chain.plan import Plan
        from .steps import VideoStepBuilder

        with config_path("transforms"):
            self.transforms = VideoStepBuilder(self.data_dir, self.training).build_all(self.params.transforms)
            self.plan = Plan(self.transforms, fuse=False, key=self.key, convert=as_clip)
