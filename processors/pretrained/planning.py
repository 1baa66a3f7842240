"""Learning from a few trial samples how a processor batches its results, and whether ours can stand in for it.

Nothing is assumed about a model: the batch that we would make is compared with the one that the library makes.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from mmproc.core.deferred import DeferredTensor
from mmproc.core.layout import Join
from mmproc.core.rng import preserve_rngs
from .encoders import Encoded, Encoder, FusedEncoder
from .families import FAMILIES, Family
from .library import KEYS, Inputs, Library, is_librarys, quietly, transformers

TESTED_VERSIONS = ("5.27",)
_WHOLE_PROCESSORS = {"Blip", "CLIP", "Gemma3", "Idefics3", "Llava", "LlavaNext", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL"}
_WHOLE_PROCESSORS |= {"Siglip", "SmolVLM", "VisionTextDualEncoder"}
_COMMON_SETTINGS = {
    *("do_resize", "size", "resample", "default_to_square", "do_center_crop", "crop_size", "do_pad", "do_convert_rgb"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "data_format", "do_pan_and_scan"),
    *("image_seq_length", "image_processor_type", "feature_extractor_type", "processor_class"),
}
_TEXT_OPTIONS = {"padding", "truncation", "max_length", "add_special_tokens"}
_TEXTS = ("a cat", "two brown dogs that run over the grass")
_PICTURE_SIZES = ((97, 260), (411, 301), (64, 64))


@dataclass
class Planned:
    """An `encoder`, with how its results are batched."""

    encoder: Encoder
    joins: dict[str, Join] = field(default_factory=dict)
    empty: dict[str, torch.Tensor] = field(default_factory=dict)
    """What a sample with no picture has in place of each result of the pictures."""
    one_per_picture: set[str] = field(default_factory=set)
    """The results with an entry for each picture."""
    reason: str = ""
    """Why the library does the work on the pictures."""

    def __str__(self) -> str:
        library = self.encoder.library
        if isinstance(self.encoder, FusedEncoder):
            return f"fused: {type(library.parts['images']).__name__}, which gave the library's result in a trial"
        whole = ", once for each batch" * bool(self.encoder.needs_whole_batch)
        return f"the library's own code: {type(library.loaded).__name__}{whole}" + (
            self.reason and f", since {self.reason}"
        )


def plan(library: Library, kinds: list[str], fuse: bool) -> Planned:
    """Choose the encoder for these `kinds` of input, and learn its joins."""
    with quietly(), preserve_rngs():
        planned = Planned(Encoder(library))
        text_keys = _learn_texts(planned) if "text" in kinds else []
        for kind in (kind for kind in kinds if kind != "text"):
            if kind == "images":
                planned.reason = _learn_fused(planned, text_keys) if fuse else "`fuse` is false"
            if kind != "images" or planned.reason:
                _learn(planned, kind)
    return planned


def _learn_texts(planned: Planned) -> list[str]:
    library, inputs = planned.encoder.library, _texts(planned.encoder.library, list(_TEXTS))
    try:
        singles, lists = Encoder(library)(inputs), library(inputs, return_tensors=None)
    except Exception:  # Some processors take no text without a picture.
        return []
    _note_joins(planned, inputs, singles)
    planned.encoder.batches_texts = all(
        isinstance(lists[key][0], list) and value.dtype == torch.int64 and value.ndim == 2
        for key, value in singles[0].items()
    )
    return list(singles[0])


def _learn(planned: Planned, kind: str) -> None:
    """Unless a trial shows that padding the samples' results gives the batch, the library gets whole batches."""
    library = planned.encoder.library
    for inputs in _trials(library, kind):
        for nests in (True, False) if kind == "images" else (library.nests_pictures,):
            library.nests_pictures = nests
            try:
                singles = Encoder(library)(inputs)
                batch = Encoder(library).batch(inputs)
            except Exception:  # It takes its inputs in another form.
                continue
            trial = replace(planned, joins={}, empty={}, one_per_picture=set())
            _note_joins(trial, inputs, singles, batch)
            if _difference(trial.joins, singles, batch, 1e-5):
                planned.encoder.needs_whole_batch.add(kind)
            _note_joins(planned, inputs, singles, batch)
            return
    planned.encoder.needs_whole_batch.add(kind)


def _learn_fused(planned: Planned, text_keys: list[str]) -> str:
    """Switch to the fused pass, or return the reason against it."""
    library = planned.encoder.library
    if isinstance(family := _family_of(library), str):
        return family
    reference = copy(library.loaded) if library.is_whole else family.settings
    if library.is_whole:
        reference.image_processor = family.settings
    encoder, inputs = FusedEncoder(library, family, text_keys), next(_trials(library, "images"))
    trial = Planned(encoder, dict(planned.joins))
    try:
        _note_joins(trial, inputs, singles := encoder(inputs))
        differing = _difference(trial.joins, singles, Encoder(replace(library, loaded=reference)).batch(inputs), 1e-6)
    except Exception as error:
        return f"a trial of the fused pass failed: {error!r:.200}"
    if differing:
        return f"the fused pass gave another {differing!r} in a trial"
    vars(planned).update(vars(trial))
    return ""


def _family_of(library: Library) -> Family | str:
    """Our stand-in for the image processor, or the reason why there is none."""
    images, version = library.parts["images"], ".".join(transformers().__version__.split(".")[:2])
    name = type(images).__name__.removesuffix("Pil").removesuffix("ImageProcessor")
    whole = type(library.loaded).__name__.removesuffix("Processor")
    if version not in TESTED_VERSIONS:
        return f"the fused pass is not tested with transformers {version}"
    if foreign := [part for part in (images, library.loaded) if not is_librarys(part)]:
        return f"{type(foreign[0]).__name__} is not one of the library's own classes"
    if name not in FAMILIES or (library.is_whole and whole not in _WHOLE_PROCESSORS):
        return f"there is no fused pass for {type(images if name not in FAMILIES else library.loaded).__name__}"
    given = {key: value for key, value in images.to_dict().items() if value is not None}
    known = _COMMON_SETTINGS | FAMILIES[name].known
    # These belong to a setting that must be off.
    unknown = [key for key in given if key not in known and not key.startswith(("_", "pan_and_scan_"))]
    unknown += [*(library.options.keys() - _TEXT_OPTIONS), *library.more_texts]
    unknown += [key for key in ("do_resize", "do_rescale") if not given.get(key)]
    unknown += ["resample"] * (given.get("resample") not in range(4))
    if not unknown:
        family = FAMILIES[name](getattr(transformers(), f"{name}ImageProcessorPil").from_dict(given))
        if (unsupported := family.unsupported()) is None:
            return family
        unknown = [unsupported]
    return f"the fused pass does not follow the setting {unknown[0]!r}"


def _trials(library: Library, kind: str) -> Iterator[Inputs]:
    """Two samples of unlike sizes, in the forms that a processor may take, from the most telling to the plainest."""
    rng, mark = np.random.default_rng(0), library.mark_of(kind) or ""
    forms: list[list[Any]]
    if kind == "images":
        first, second, third = (rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in _PICTURE_SIZES)
        forms = [[[first], [second, third]], [[first], [second]]]
    elif kind == "audio":
        forms = [[rng.uniform(-0.5, 0.7, count).astype(np.float32) for count in (4000, 9000)]]
    else:
        forms = [
            [torch.from_numpy(rng.integers(256, size=(4, 3, *size), dtype=np.uint8)) for size in _PICTURE_SIZES[:2]]
        ]
    for values in forms:
        if library.tokenizer is not None:
            # Asked to pad the texts, the library would also change how it pads the audio.
            texts = _TEXTS[:1] * 2 if kind == "audio" else _TEXTS
            counts = list(map(len, values)) if kind == "images" else [1, 1]
            yield _texts(library, [mark * count + text for count, text in zip(counts, texts, strict=True)]) | {
                kind: values
            }
        yield {kind: values}


def _texts(library: Library, texts: list[str]) -> Inputs:
    return {"text": texts} | {key: list(_TEXTS) for key in library.more_texts}


def _note_joins(planned: Planned, inputs: Inputs, singles: list[Encoded], batch: Any = None) -> None:
    """The library's own `batch` shows what it pads with. The first sample is the shorter."""
    tokenizer, counts = planned.encoder.library.tokenizer, list(map(len, inputs.get("images", ())))
    made_from = [key for kind in inputs.keys() & KEYS.keys() - {"text"} for key in KEYS[kind]] or ["text", "messages"]
    ids = next((key for key in ("input_ids", "labels") if key in singles[0]), None)
    for key, first in singles[0].items():
        values = [single.get(key) for single in singles]
        if not all(isinstance(value, torch.Tensor | DeferredTensor) and value.shape for value in values):
            continue
        shapes, axes = [tuple(single[key].shape) for single in singles], len(first.shape)
        lengths = [tuple(single[ids].shape) for single in singles] if ids else []
        if [shape[:2] for shape in shapes] == lengths and not first.dtype.is_floating_point:
            pads = {
                ids: tokenizer.pad_token_id,
                "token_type_ids": tokenizer.pad_token_type_id,
                "special_tokens_mask": 1,
            }
            is_left = tokenizer.padding_side == "left"
            if batch and key in batch and key not in pads and shapes[0][1] < batch[key].shape[1]:
                pads[key] = batch[key][0, 0 if is_left else -1].flatten()[-1].item()
            planned.joins[key] = Join("tokens", axes, pads.get(key) or 0, is_left, ("text", "messages"))
            planned.encoder.token_keys.add(key)
            continue
        is_by_row = all(shape[0] == 1 for shape in shapes) and max(counts, default=2) > 1 and axes > 1
        planned.joins[key] = Join("rows" if is_by_row else "concatenated", axes, made_from=made_from)
        if counts:
            planned.empty[key] = torch.empty((0, *shapes[0][1 + is_by_row :]), dtype=first.dtype, device="cpu")
        if counts == [shape[0] for shape in shapes] and not is_by_row:
            planned.one_per_picture.add(key)


def without_batch_axis(value: Any) -> Any:
    """The only entry of `value`."""
    if not isinstance(value, DeferredTensor):
        return value[0]
    value.shape = value.shape[1:]
    return value


def _difference(joins: dict[str, Join], singles: list[Encoded], batch: dict[str, Any], margin: float) -> str | None:
    """A key in which the joined `singles` are not the library's `batch`."""
    for key in {*batch, *singles[0]}:
        if key not in joins or not isinstance(batch.get(key), torch.Tensor):
            return key
        values = [copy(single[key]) for single in singles]
        ours = joins[key](values if joins[key].kind == "concatenated" else list(map(without_batch_axis, values)))
        if ours is None or (ours.shape, ours.dtype) != (batch[key].shape, batch[key].dtype):
            return key
        if not torch.allclose(ours, batch[key], rtol=0, atol=margin):
            return key
    return None
