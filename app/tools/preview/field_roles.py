"""Which fields of a sample are pictures, boxes and masks, as it goes from stage to stage."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from mmproc.core.pipeline import Stage
from mmproc.core.processor import trait
from mmproc.processors.arrays import ValueProcessor
from mmproc.processors.batch.masking import MaskTensorProcessor
from mmproc.processors.batch.mixing import Mixer
from mmproc.processors.detection.chains import DETRImageAndTargetProcessor
from mmproc.processors.detection.steps import DetectionNormalize, DetectionStep
from mmproc.processors.image.buckets import AspectBucket
from mmproc.processors.image.chain.adapters import OnImage
from mmproc.processors.image.chain.base import Chain
from mmproc.processors.image.chain.operations import native_name
from mmproc.processors.image.frcnn import FRCNNPreprocess
from mmproc.processors.image.views import MultiView
from mmproc.processors.pretrained.base import Pretrained
from mmproc.processors.regions.boxes import BBoxProcessor, TransformerBboxProcessor
from .colours import UINT8_RANGE, Colours, after, changed_by, colours_of, of_pixel_values, of_views, runs_built_in_code


@dataclass(frozen=True)
class Boxes:
    """How to read a field as boxes."""

    picture: str | None
    """The key of their picture. None for regions, which always refer to the record's original picture."""
    format: str = "xyxy"
    relative: bool | None = False
    """Whether they are fractions of the picture, and not pixels. None if that must be guessed from the values."""
    part: str | None = None
    """If the field is a dict: the key of the boxes in it."""
    labels: str | None = None
    size: tuple[str, str] | None = None
    """The keys of the width and height that the pixels refer to."""
    is_assumed: bool = False
    """Whether unknown code has changed them, so that the format is only assumed."""


@dataclass
class FieldRoles:
    """By key: the scaling of each picture, how to read each field of boxes, and where masks belong."""

    colours: dict[str, Colours] = field(default_factory=dict)
    boxes: dict[str, Boxes] = field(default_factory=dict)
    masks: dict[str, str] = field(default_factory=dict)
    """For each key of masks, the key of their picture."""

    @classmethod
    def of_record(cls, stages: Sequence[Stage], record: Mapping[str, Any]) -> "FieldRoles":
        """The roles of a raw record's fields. Each has the role that the first stage to read it expects."""
        roles = cls()
        for stage in stages:
            roles._add_inputs(stage, record)
        roles.boxes.setdefault("target", Boxes("image", part="boxes"))  # as COCO's files are read
        return roles

    def _add_inputs(self, stage: Stage, row: Mapping[str, Any]) -> None:
        key = _picture_key(stage, row)
        if key and (source := stage.source(key)) in row:
            self.colours.setdefault(source, colours_of(row[source]))
        for own_key, boxes in _boxes_read(stage, key).items():
            self.boxes.setdefault(stage.source(own_key), _renamed(boxes, stage.inputs or {}))
        if key and (masks := _targets(stage.processor).get("masks")):
            self.masks.setdefault(stage.source(masks), stage.source(key))

    def follow(self, stage: Stage, before: Mapping[str, Any], changed: Collection[str]) -> None:
        """Update the roles after `stage` has run on the fields `before`, and has changed the keys `changed`."""
        self._add_inputs(stage, before)
        key = _picture_key(stage, before)
        start = self.colours.get(stage.source(key)) if key else None
        if key and (value := before.get(stage.source(key))) is not None and colours_of(value) == UINT8_RANGE:
            start = UINT8_RANGE  # An integer picture runs from 0 to 255, whichever stage made it.
        self.mark_uncertain(stage.name, changed)
        result = "masked" if isinstance(stage.processor, MaskTensorProcessor) else key
        if result and start and (target := stage.target(result)):
            self.colours[target] = after(start, stage.processor)
        if isinstance(stage.processor, MultiView):
            self.colours |= {stage.target(name) or name: each for name, each in of_views(stage.processor).items()}
        if isinstance(stage.processor, Pretrained) and (target := stage.target("pixel_values")):
            self.colours[target] = of_pixel_values(stage.processor)
        for own_key, boxes in _boxes_written(stage, key).items():
            if target := stage.target(own_key):
                self.boxes[target] = _renamed(boxes, stage.outputs)
        if key and (masks := _targets(stage.processor).get("masks")):
            self.masks[stage.target(masks) or masks] = stage.target(key) or key

    def mark_uncertain(self, name: str, changed: Collection[str]) -> None:
        """Mark the pictures and boxes among `changed` as altered in an unknown way by the step `name`."""
        for key in changed:
            if key in self.colours:
                self.colours[key] = changed_by(name)
            if key in self.boxes:
                self.boxes[key] = replace(self.boxes[key], is_assumed=True)


def _picture_key(stage: Stage, row: Mapping[str, Any]) -> str | None:
    """The processor's own name for the picture or clip that it works on."""
    processor, seen = stage.processor, stage.inputs or row
    if isinstance(processor, Chain | ValueProcessor):
        return processor.key if processor.key in ("image", "video") else None
    if isinstance(processor, DetectionStep):
        return "img" if isinstance(processor, DETRImageAndTargetProcessor) and "img" in seen else "image"
    if isinstance(processor, Mixer):
        return str(processor.params.field or ("image" if "image" in seen else "x"))
    if isinstance(processor, MaskTensorProcessor):
        return str(processor.params.field or ("x" if "x" in seen else "image"))
    return "image" if isinstance(processor, FRCNNPreprocess | AspectBucket) else None


def _targets(processor: Any) -> Mapping[str, str]:
    plan = trait(processor, "plan")
    return plan.targets.keys if isinstance(processor, Chain) and plan and plan.targets else {}


def _boxes_read(stage: Stage, picture: str | None) -> dict[str, Boxes]:
    processor = stage.processor
    if isinstance(processor, DetectionStep):
        return {"target": Boxes(picture, part="boxes")}
    if isinstance(processor, TransformerBboxProcessor):
        key, width, height = processor.reads
        return {key: Boxes(None, size=(width, height))}
    if "boxes" in (keys := _targets(processor)):
        return {keys["boxes"]: Boxes(picture, processor.plan.targets.box_format, labels=keys.get("labels"))}
    return {}


def _boxes_written(stage: Stage, picture: str | None) -> dict[str, Boxes]:
    processor = stage.processor
    if isinstance(processor, TransformerBboxProcessor):
        return {"bbox": Boxes(None, relative=True)}
    if isinstance(processor, BBoxProcessor):
        return {"bbox": Boxes(None, relative=None, part="coordinates")}
    return {key: _after(boxes, processor) for key, boxes in _boxes_read(stage, picture).items()}


def _after(boxes: Boxes, step: Any) -> Boxes:
    if isinstance(step, OnImage):
        return boxes
    if not (native_name(step) or runs_built_in_code(step)):
        boxes = replace(boxes, is_assumed=True)
    if isinstance(step, DetectionNormalize):
        return replace(boxes, format="cxcywh", relative=True)
    if native_name(step) == "ConvertBoundingBoxFormat":
        return replace(boxes, format=str(getattr(step.format, "name", step.format)).lower())
    branches = step.branches if isinstance(step, DetectionStep) else [getattr(step, "transforms", ())]
    first, *others = (reduce(_after, branch, boxes) for branch in branches or [()])
    return first if all(other == first for other in others) else replace(first, is_assumed=True)


def _renamed(boxes: Boxes, keys: Mapping[str, Any]) -> Boxes:
    size = boxes.size and (keys.get(boxes.size[0], boxes.size[0]), keys.get(boxes.size[1], boxes.size[1]))
    picture, labels = (key and (keys.get(key) or key) for key in (boxes.picture, boxes.labels))
    return replace(boxes, picture=picture, labels=labels, size=size)
