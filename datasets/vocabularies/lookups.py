"""Noting what a member looks up while it runs, so that users' subclasses and datasets need no help to be counted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

from ...core.errors import ConfigError
from ...core.processor import BaseProcessor, Columns
from ...core.stage import Stage
from ...processors.answers import M4CAnswerProcessor, MultiClassFromFile, VQAAnswerProcessor
from ...processors.answers.base import string_lists
from ...processors.text.vocab import VocabProcessor
from ...processors.text.vocabulary import SPECIALS

STAND_IN = "stand-in"
"""The one ordinary entry of the file that a member is built with. Every word gets its index."""
Notes = defaultdict[str, list[str]]
"""What was looked up, by member name."""

_notes: ContextVar[Notes] = ContextVar("notes")


@contextmanager
def taking_notes() -> Iterator[Notes]:
    token = _notes.set(notes := Notes(list))
    try:
        yield notes
    finally:
        _notes.reset(token)


def stand_in_lines(graph_answers: Iterable[str]) -> list[str]:
    """A file that every kind of member accepts."""
    return [*SPECIALS, STAND_IN, *graph_answers]


class _NotingIndex(dict[str, int]):
    """Knows every word, as a vocabulary of the whole dataset would."""

    def __init__(self, member: str, index: Mapping[str, int]) -> None:
        super().__init__(index)
        self._member, self._any_word = member, index[STAND_IN]

    def __contains__(self, word: object) -> bool:
        return True

    def get(self, word: str, default: Any = None) -> int:
        _notes.get()[self._member].append(word)
        return dict.get(self, word, self._any_word)

    __getitem__ = get


def watch(name: str, processor: Any) -> None:
    """From now on its look-ups are noted. Stages must be made before this, which hides overrides from `claim`."""
    vocabs = [getattr(processor, key, None) for key in ("vocab", "answer_vocab", "label_vocab")]
    indexes = [
        (holder, key, index)
        for holder in (processor, *vocabs)
        for key, index in _attributes(holder).items()
        if isinstance(index, dict) and STAND_IN in index
    ]
    if not indexes:
        raise ConfigError("did not read its `vocab_file` when it was built, so its look-ups cannot be followed", name)
    for holder, key, index in indexes:
        setattr(holder, key, _NotingIndex(name, index))
    if type(processor).process_batch in _ANSWERS_IN:
        processor.process_batch = _NotingAnswers(name, processor)


def _attributes(holder: Any) -> dict[str, Any]:
    getattr(holder, "stoi", None)  # A word vocabulary makes it when it is first asked for.
    return getattr(holder, "__dict__", {})


def _whole_answers(processor: Any, columns: Columns, result: Mapping[str, Any]) -> Iterable[str]:
    given = columns["answer_tokens" if "answer_tokens" in columns else "answers"]
    return chain.from_iterable(row[: len(raw)] for row, raw in zip(result["answers"], given, strict=True))


def _words_of_answers(processor: Any, columns: Columns, result: Mapping[str, Any]) -> Iterable[str]:
    return chain.from_iterable(map(processor.tokenize, chain.from_iterable(result["answers"])))


def _labels(processor: Any, columns: Columns, result: Mapping[str, Any]) -> Iterable[str]:
    return map(str, columns["label"])


_ANSWERS_IN = {
    VQAAnswerProcessor.process_batch: _whole_answers,
    M4CAnswerProcessor.process_batch: _words_of_answers,
    MultiClassFromFile.process_batch: _labels,
}


class _NotingAnswers:
    """Notes each annotator's answer once. VQA looks up a lone answer ten times, and M4C ten equal ones once."""

    def __init__(self, member: str, processor: Any) -> None:
        self._member, self._processor = member, processor

    def __call__(self, columns: Columns) -> Mapping[str, Any]:
        process_batch = type(self._processor).process_batch
        with taking_notes():
            result: Mapping[str, Any] = process_batch(self._processor, columns)
        _notes.get()[self._member] += _ANSWERS_IN[process_batch](self._processor, columns, result)
        return result


def without_results(stage: Stage) -> Stage:
    """For the last stage to run: a faster one that notes the same entries, if its class allows."""
    batch_path = type(stage.processor).process_batch if stage.batched else None
    if batch_path is VocabProcessor.process_batch:
        return Stage(stage.name, _OnlyNoting(stage, _token_rows), stage.inputs)
    # With extra scores it may read other keys, and find a sample bad.
    if batch_path is VQAAnswerProcessor.process_batch and not stage.processor._extra_scores:
        return Stage(stage.name, _OnlyNoting(stage, _answer_rows), stage.inputs)
    return stage


def _token_rows(processor: VocabProcessor, columns: Columns) -> list[list[str]]:
    rows, limit = processor._token_rows(columns), processor.max_length
    return rows if limit is None or max(map(len, rows)) <= limit else [row[:limit] for row in rows]


def _answer_rows(processor: VQAAnswerProcessor, columns: Columns) -> list[list[str]]:
    if "answer_tokens" in columns:
        return string_lists(columns["answer_tokens"], "answer_tokens")
    return processor._preprocessed_answers(columns)


class _OnlyNoting(BaseProcessor):
    writes = ()

    def __init__(self, stage: Stage, rows_of: Callable[[Any, Columns], list[list[str]]]) -> None:
        self._member, self._processor, self._rows_of = stage.name, stage.processor, rows_of
        self.config, self.reads, self.deterministic = stage.processor.config, stage.reads, stage.deterministic

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        _notes.get()[self._member] += chain.from_iterable(self._rows_of(self._processor, columns))
        return {}
