"""The BERT and RoBERTa tokenizers. The special tokens come from the model, so the two kinds differ only in name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmproc.core.errors import BadSample
from mmproc.core.iteration import grouped
from mmproc.core.processor import BaseProcessor, Columns, param, registry
from mmproc.core.stats import MarkedTokens
from .base import TENSORS, TokenizerProcessor, is_correct, probability_param, reads_of
from .engine import Encoded


@registry.register_processor("bert_tokenizer")
class BertTokenizer(TokenizerProcessor):
    """Turns `text`, `text_a` or `tokens`, and an optional `text_b`, into a transformer's padded inputs.

    It returns `input_ids`, `input_mask`, `segment_ids`, `lm_label_ids`, and the pieces as `tokens` and `text`.

    Example:
        >>> tokenizer = BertTokenizer(tokenizer_config={"type": "bert-base-uncased"}, max_seq_length=6)
        >>> result = tokenizer({"text": "Two dogs"})
        >>> result["tokens"]
        ['[CLS]', 'two', 'dogs', '[SEP]']
        >>> result["input_ids"]
        tensor([ 101, 2048, 6077,  102,    0,    0])
    """


@registry.register_processor("roberta_tokenizer")
class RobertaTokenizer(BertTokenizer):
    """The same as `bert_tokenizer`, which takes the special tokens from the model."""


@registry.register_processor("masked_token")
class MaskedTokenProcessor(TokenizerProcessor):
    """Like `bert_tokenizer`, but it reads `text_a`, masks by default, and returns `is_correct` instead of `text`.

    `lm_label_ids` has the original id at each target, and -1 elsewhere.

    Example:
        >>> bert = {"type": "bert-base-uncased"}
        >>> processor = MaskedTokenProcessor(tokenizer_config=bert, max_seq_length=6, mask_probability=1.0)
        >>> processor({"text_a": "Two dogs"})["lm_label_ids"]
        tensor([  -1, 2048, 6077,   -1,   -1,   -1])
    """

    class Params(TokenizerProcessor.Params):
        mask_probability: float = probability_param(0.15)

    reads = reads_of(("text_a",), "text_b", "is_correct")
    writes = (*TENSORS, "tokens", "is_correct")

    def _extra_outputs(self, result: dict[str, Any], unmasked: Encoded, columns: Columns) -> dict[str, Any]:
        return {"is_correct": is_correct(columns)}


@registry.register_processor("masked_roberta_tokenizer")
class MaskedRobertaTokenizer(MaskedTokenProcessor):
    """The same as `masked_token`, which takes the special tokens from the model."""


@registry.register_processor("multi_sentence_bert_tokenizer")
class MultiSentenceBertTokenizer(BaseProcessor):
    """Like `bert_tokenizer` on each of the sentences in `text`. A sentence's `segment_ids` are its position."""

    class Params(TokenizerProcessor.Params):
        fusion: str = param("`concat` joins the sentences' tensors end to end. Anything else stacks them.", "concat")

    thread_safe = True
    reads = ("text",)
    writes = BertTokenizer.writes

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        shared = {key: self.config[key] for key in TokenizerProcessor.Params.__annotations__ if key in self.config}
        self.tokenizer = BertTokenizer(shared, data_dir=self.data_dir)

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        return self.tokenizer.deterministic

    def get_vocab_size(self) -> int:
        """Return the number of tokens that the tokenizer has, including added ones."""
        return self.tokenizer.get_vocab_size()

    def tokenize(self, text: str) -> list[str]:
        """Split `text` into pieces, without truncating it or adding special tokens."""
        return self.tokenizer.tokenize(text)

    def mark_tokens(self, item: Mapping[str, Any]) -> list[MarkedTokens]:
        """List the pieces of each sentence of the sample `item`, and mark those that are unknown or cut off."""
        sentences = item["text"] if isinstance(item["text"], list | tuple) else [item["text"]]
        return [marked for sentence in sentences for marked in self.tokenizer.mark_tokens({"text": sentence})]

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        groups = [text if isinstance(text, list | tuple) else [text] for text in columns["text"]]
        if not all(groups):
            raise BadSample("`text` is an empty list, but at least one sentence is needed", "bad text")
        counts = list(map(len, groups))
        seeds = columns.seeds and [
            seed ^ position for seed, count in zip(columns.seeds, counts, strict=True) for position in range(count)
        ]
        sentences = [sentence for group in groups for sentence in group]
        each = self.tokenizer.process_batch(Columns({"text": sentences}, len(sentences), seeds))
        each["segment_ids"].numpy()[:] = np.array([[position] for count in counts for position in range(count)])
        tokens = grouped(each["tokens"], counts)
        return {key: self._fused(each[key], counts) for key in TENSORS} | {"tokens": tokens, "text": list(tokens)}

    def _fused(self, rows: torch.Tensor, counts: list[int]) -> Any:
        """Concatenate or stack each sample's rows. `counts` has the number of sentences in each sample."""
        shape = (-1,) if self.params.fusion == "concat" else (-1, rows.shape[1])
        if len(set(counts)) == 1:
            return rows.view(len(counts), *shape)
        return [group.view(shape) for group in rows.split(counts)]


@registry.register_processor("multi_sentence_roberta_tokenizer")
class MultiSentenceRobertaTokenizer(MultiSentenceBertTokenizer):
    """The same as `multi_sentence_bert_tokenizer`, which takes the special tokens from the model."""
