"""Waveforms."""

from typing import Any

import torch

from mmproc.core.errors import DataError
from mmproc.core.processor import param, registry
from mmproc.processors.arrays import ValueProcessor, as_tensor, cut_or_padded


@registry.register_processor("truncate_or_pad")
class TruncateOrPad(ValueProcessor):
    """Keeps `output_size` samples of the first channel of [channels, samples], which is bare or under `audio`."""

    class Params:
        output_size: int = param("The length of the result. A shorter recording is followed by zeros.", minimum=1)

    key = "audio"

    def transform(self, value: Any) -> torch.Tensor:
        audio = as_tensor(value, "the audio")
        if audio.ndim != 2 or not len(audio):
            raise DataError(f"the audio must have shape [channels, samples], not {list(audio.shape)}")
        return cut_or_padded(audio[0], self.params.output_size)
