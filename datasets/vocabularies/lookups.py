"""Noting what a member looks up while it runs, so that users' subclasses and datasets need no help to be counted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

from ...core.errors import ConfigError
from ...core.processor import BaseProcessor, Columns
from ...core.stage import Stage
from ...processors.answers import M4CAnswerProcessor, MultiClassFromFile, VQAAnswerProcessor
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
    """For the last stage to run: a faster one that notes the same words, if its class allows."""
    if not (stage.batched and type(stage.processor).process_batch is VocabProcessor.process_batch):
        return stage
    return Stage(stage.name, _NotingWords(stage), stage.inputs)


class _NotingWords(BaseProcessor):
    deterministic = thread_safe = True
    writes = ()

    def __init__(self, stage: Stage) -> None:
        self._member, self._processor, self.reads = stage.name, stage.processor, stage.reads

    def process_batch(self, columns: Columns) -> Mapping[str, Any]:
        rows, limit = self._processor._token_rows(columns), self._processor.max_length
        if limit is not None and max(map(len, rows)) > limit:
            rows = [row[:limit] for row in rows]
        _notes.get()[self._member] += chain.from_iterable(rows)
        return {}
