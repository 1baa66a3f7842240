"""Masked-token targets for a whole collated batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmproc.core.errors import ConfigError, DataError, config_path
from mmproc.core.processor import BatchProcessor, keys_read, param, registry
from .base import probability_param
from .engine import TokenizerConfig, build_engine
from .masking import NO_LABEL, Masker


@registry.register_processor("masked_token_targets")
class MaskedTokenTargets(BatchProcessor):
    """Masks a batch's `input_ids` as BERT does, and returns them with the targets, `lm_label_ids`.

    `input_mask` or `length` says where the padding is. A batch with any ordinary token has at least one target.
    """

    class Params:
        tokenizer_config: TokenizerConfig | None = param("The tokenizer that made the ids, if one did.", None)
        vocab_size: int | None = param("Without a tokenizer: how many ids there are.", None, minimum=1)
        mask_index: int | None = param("Without a tokenizer: the id of the mask token.", None, minimum=0)
        special_indices: list[int] | None = param(
            "Without a tokenizer: ids that are never targets or replacements. Null means 0 to 3, as in `vocab`.",
            None,
            minimum=0,
        )
        mask_probability: float = probability_param(0.15)
        ignore_index: int = param("The label where there is no target. torch's losses expect -100.", NO_LABEL)

    thread_safe = True
    reads = ("input_ids", ("input_mask", "length"))
    writes = ("input_ids", "lm_label_ids")

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        params = self.params
        explicit = params.vocab_size, params.mask_index, params.special_indices
        if params.tokenizer_config and explicit == (None, None, None):
            engine = build_engine(params.tokenizer_config, self.data_dir)
            with config_path("tokenizer_config"):
                self._masker = engine.masker()
        elif not params.tokenizer_config and None not in explicit[:2]:
            specials = range(4) if params.special_indices is None else params.special_indices
            self._masker = Masker(params.vocab_size, params.mask_index, specials)
        else:
            raise ConfigError("give either `tokenizer_config`, or `vocab_size` and `mask_index`")
        if not self._masker.ordinary_count:
            raise ConfigError("leaves no id that is not special", "vocab_size")

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(item, Mapping):
            raise DataError(f"the input must be a batch with `input_ids`, not {item!r:.80}")
        padding_key = keys_read(self.reads, item)[1]
        given = item["input_ids"]
        if not isinstance(given, torch.Tensor) or given.dtype not in (torch.int32, torch.int64) or not given.ndim:
            raise DataError(f"`input_ids` must be a padded int64 or int32 tensor, not {given!r:.80}")
        if "lm_label_ids" in item and (torch.as_tensor(item["lm_label_ids"]) >= 0).any():
            raise DataError("the batch is masked already. Set the tokenizer's `mask_probability` to 0.")
        ids, real = given.numpy(force=True), torch.as_tensor(item[padding_key]).numpy(force=True)
        real = np.arange(ids.shape[-1]) < real[..., None] if padding_key == "length" else real != 0
        if real.shape != ids.shape:
            raise DataError(f"`{padding_key}` does not fit `input_ids`, which has shape {list(ids.shape)}")
        if (highest := ids[real].max(initial=0)) >= self._masker.vocab_size:
            raise DataError(f"`input_ids` has the id {highest}, but the vocabulary has {self._masker.vocab_size} ids")

        # Padding gets no random numbers, so that the targets do not depend on how far the batch is padded.
        uniforms = np.ones((*ids.shape, 2))
        uniforms[real] = torch.rand(int(real.sum()), 2, generator=self.generator(), dtype=torch.float64, device="cpu")
        masked, chosen = self._masker(ids, real, uniforms, self.params.mask_probability, at_least_one=True)
        labels = np.where(chosen, ids, self.params.ignore_index).astype(np.int64)
        return {
            "input_ids": torch.from_numpy(masked).to(given.device),
            "lm_label_ids": torch.from_numpy(labels).to(given.device),
        }
