"""Any Hugging Face tokenizer, image processor, feature extractor or whole processor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from mmproc.core.deferred import resolved
from mmproc.core.errors import BadSample, ConfigError, DataError
from mmproc.core.layout import BatchLayout
from mmproc.core.media.audio import AudioFile
from mmproc.core.processor import Columns, keys_read, param, registry
from mmproc.core.stats import MarkedTokens
from .base import Pretrained
from .library import KEYS, Library


@registry.register_processor("hf_processor")
class HuggingFaceProcessor(Pretrained):
    """Replaces those of `text`, `image`, `images`, `audio` and `video` that a model takes by the model's inputs.

    A loader's batch is what one call of the library on the whole batch gives.

    Example:
        >>> result = HuggingFaceProcessor(model="google/vit-base-patch16-224")({"image": "demo/images/0000.jpg"})
        >>> result["pixel_values"].shape
        torch.Size([3, 224, 224])
    """

    class Params(Pretrained.Params):
        max_length: int | None = param("Cut texts to this many tokens.", None, minimum=1)
        truncation: bool | None = param(
            "True cuts texts to the model's own limit. Default: if `max_length` is set.", None
        )
        padding: Literal["longest", "max_length"] | bool | None = param(
            "Default: the library's own, and to the batch's longest where that leaves rows unequal.", None
        )
        more_texts: list[str] = param("Keys whose strings the library takes beside `text`, such as `suffix`.", [])
        call_options: dict[str, Any] = param("Further keywords for each call of the library.", {})

        def __post_init__(self) -> None:
            for key in self.call_options.keys() & {"max_length", "truncation", "padding", "padding_side"}:
                raise ConfigError("is a param of its own", "call_options", key)

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.uses_up = tuple(key for kind in self.plan.encoder.library.parts for key in KEYS[kind])  # type: ignore[misc]
        self.reads = (self.uses_up, *self.params.more_texts)
        self.uses_up += tuple(self.params.more_texts)  # type: ignore[misc]

    def _library(self) -> Library:
        params = self.params
        truncation = True if params.truncation is None and params.max_length else params.truncation
        # Padding to the longest is left to the loader, which knows the batch.
        padding = None if params.padding is None else params.padding == "max_length" and "max_length"
        given = {"max_length": params.max_length, "truncation": truncation, "padding": padding}
        library = Library(self.processor, {k: v for k, v in given.items() if v is not None}, params.more_texts)
        if library.options and library.parts.keys() >= {"text", "audio"}:  # They would cut and pad the audio too.
            library.options = {"text_kwargs": library.options}
        library.options |= params.call_options
        return library

    @property
    def batch_layout(self) -> BatchLayout:  # type: ignore[override]
        """The joins that its trial has shown. Texts that are padded cannot be packed."""
        if self.params.padding == "max_length":
            return replace(super().batch_layout, packing_refusal="its processor pads them with `padding: max_length`")
        return super().batch_layout

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        keys_read(self.reads or (), columns)
        encoder = self.plan.encoder
        parts, inputs = encoder.library.parts, dict[str, list[Any]]()
        if "text" in parts and "text" in columns:
            inputs = {key: list(map(_text, columns[key])) for key in ("text", *self.params.more_texts)}
        if "images" in parts and (pictures := self._pictures(columns)) is not None:
            inputs["images"] = pictures
        if "audio" in parts and "audio" in columns:
            inputs["audio"] = [_waveform(value, parts["audio"].sampling_rate) for value in columns["audio"]]
        if "videos" in parts and "video" in columns:
            inputs["videos"] = list(map(resolved, columns["video"]))
        results, library = encoder(inputs), encoder.library
        if "text_kwargs" in library.options and "audio" in inputs and "labels" in results[0]:
            # Whisper's processor passes over the options for the text.
            labels = library.tokenizer(inputs["text"], **library.options["text_kwargs"])["input_ids"]
            results = [result | {"labels": torch.tensor([own])} for result, own in zip(results, labels, strict=True)]
        return self._columns(results, columns)

    def mark_tokens(self, item: Mapping[str, Any]) -> list[MarkedTokens]:
        """The tokens of the text of `item`, without those of its pictures."""
        library = self.plan.encoder.library
        if (tokenizer := library.tokenizer) is None or "text" not in item:
            return []
        tokens, added = tokenizer.tokenize(_text(item["text"])), tokenizer.num_special_tokens_to_add()
        is_cut = self.params.truncation or (self.params.truncation is None and self.params.max_length)
        limit = (self.params.max_length or tokenizer.model_max_length) if is_cut else None
        unknown = [n for n, token in enumerate(tokens) if token == tokenizer.unk_token != tokenizer.eos_token]
        return [MarkedTokens(tokens, unknown, range(limit - added, len(tokens)) if limit else (), limit, added)]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise BadSample(f"a text must be one string, not {value!r:.60}", "bad text")
    return value


def _waveform(value: Any, rate: int) -> np.ndarray:
    """One channel of floats, from [samples], from [channels, samples], or from Hugging Face's dict."""
    value = resolved(replace(value, sample_rate=rate) if isinstance(value, AudioFile) else value)
    if isinstance(value, Mapping):
        if value["sampling_rate"] != rate:
            raise DataError(f"the audio has {value['sampling_rate']} samples a second, but the model takes {rate}")
        value = value["array"]
    wave = np.asarray(value)
    if wave.dtype.kind != "f" or not (wave.ndim == 1 or (wave.ndim == 2 and len(wave) <= wave.shape[1])):
        raise DataError(f"`audio` must be floats of [samples] or [channels, samples], not {wave.dtype} {wave.shape}")
    return (wave.mean(0) if wave.ndim == 2 else wave).astype(np.float32, copy=False)
