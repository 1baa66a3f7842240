"""What the answer processors share: the soft score, the vocabulary and the preprocessors."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from ...core import buffers
from ...core.build import build_processor
from ...core.chunk import Column
from ...core.errors import BadSample, DataError, config_path
from ...core.params import param
from ...core.processor import BaseProcessor, Columns, claim
from ...core.randomness import seed_globals
from .vocabulary import AnswerVocab, read_entries


def soft_score(votes: Any, annotators: Any) -> Any:
    """VQA accuracy, min(1, votes / 3), averaged over leaving out each annotator. Takes numbers or arrays."""
    return (votes * np.minimum(1, (votes - 1) / 3) + (annotators - votes) * np.minimum(1, votes / 3)) / annotators


def zero_scores(*shape: int) -> torch.Tensor:
    scores = buffers.empty(shape, torch.float32)
    scores.numpy().fill(0)
    return scores


def string_lists(column: Column, key: str) -> list[list[str]]:
    """The column, checked. The caller must leave the lists as they are."""
    if set(map(type, column)) == {list} and set(map(type, chain.from_iterable(column))) <= {str}:
        return list(column)
    for row in column:
        if not (isinstance(row, list | tuple | np.ndarray) and all(isinstance(entry, str) for entry in row)):
            raise BadSample(f"`{key}` must be a list of strings, not {row!r:.80}", f"bad {key}")
    return [list(map(str, row)) for row in column]


def preprocessed(preprocessor: Any, rows: list[list[str]], seeds: list[int] | None) -> list[list[str]]:
    if not claim(preprocessor, "deterministic"):
        results = []
        for position, row in enumerate(rows):
            if seeds:
                seed_globals(seeds[position])
            results.append(_converted(preprocessor, row))
        return results
    # Annotators mostly agree, so few of a batch's answers are distinct.
    distinct = list(dict.fromkeys(chain.from_iterable(rows)))
    convert = dict(zip(distinct, _converted(preprocessor, distinct), strict=True)).__getitem__
    return [list(map(convert, row)) for row in rows]


def _converted(preprocessor: Any, texts: list[str]) -> list[str]:
    if texts and claim(preprocessor, "process_batch"):
        results = list(preprocessor.process_batch(Columns({"text": texts}, len(texts)))["text"])
    else:
        results = [(preprocessor({"text": text}) or {}).get("text") for text in texts]
    for result in results:
        if not isinstance(result, str):
            raise DataError(
                f"the preprocessor must return a string under `text`, as `simple_word` does, not {result!r:.80}"
            )
    return results


@dataclass
class AnswerParams:
    vocab_file: str = param("One entry per line: as given, or under `data_dir`.")


class AnswerProcessor(BaseProcessor):
    """Has an answer vocabulary, and builds its param `preprocessor`."""

    worth_caching = False

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.answer_vocab = vocab = AnswerVocab(read_entries(self.params.vocab_file, self.data_dir))
        self.num_answers: int = self.params.num_answers
        self.UNK_IDX = vocab.UNK_INDEX
        self.PAD_IDX, self.BOS_IDX = vocab.word2idx(vocab.PAD_TOKEN), vocab.word2idx(vocab.START_TOKEN)
        self.EOS_IDX = vocab.stoi.get(vocab.END_TOKEN, len(vocab))
        self._preprocessors: list[Any] = []
        self.preprocessor = self._build_preprocessor("preprocessor")

    def _build_preprocessor(self, key: str) -> Any:
        if (spec := getattr(self.params, key)) is None:
            return None
        with config_path(key):
            self._preprocessors.append(build_processor(spec, self.data_dir, training=self.training))
        return self._preprocessors[-1]

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        return all(claim(inner, "deterministic") for inner in self._preprocessors)

    @property
    def thread_safe(self) -> bool:  # type: ignore[override]
        return all(claim(inner, "deterministic") and claim(inner, "thread_safe") for inner in self._preprocessors)

    def get_vocab_size(self) -> int:
        return len(self.answer_vocab)

    def get_true_vocab_size(self) -> int:
        return len(self.answer_vocab)

    def _preprocessed_answers(self, columns: Columns) -> list[list[str]]:
        rows = string_lists(columns["answers"], "answers")
        if self.preprocessor is None:
            raise DataError("`answers` needs a `preprocessor`, such as {type: simple_word}. `answer_tokens` does not.")
        return preprocessed(self.preprocessor, rows, columns.seeds)
