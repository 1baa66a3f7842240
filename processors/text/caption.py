"""Word indices back to words."""

from typing import Any

from mmproc.core.errors import DataError, config_path
from mmproc.core.processor import BaseProcessor, param, registry
from .vocabulary import Vocab, VocabParams, decode_indices


@registry.register_processor("caption")
class CaptionProcessor(BaseProcessor):
    """Turns a bare sequence of word indices, up to the end token, into `tokens` and their `caption`."""

    class Params:
        vocab: VocabParams = param("The vocabulary.")

    deterministic = thread_safe = True
    runs_by_default = False

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        with config_path("vocab"):
            self.vocab = Vocab(self.params.vocab, self.data_dir)

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        indices = item.tolist() if hasattr(item, "tolist") else item
        if not isinstance(indices, list | tuple) or not all(hasattr(index, "__index__") for index in indices):
            raise DataError(f"the input must be one sequence of word indices, not {item!r:.80}")
        tokens = decode_indices(map(int, indices), self.vocab)
        return {"tokens": tokens, "caption": " ".join(tokens)}
