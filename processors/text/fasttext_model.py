"""fastText's word and sentence vectors, computed in batches from a mapped model."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from ...core.files import signature
from .fasttext_file import FastTextFile

MOST_REMEMBERED_BYTES = 1 << 26
"""The limit on remembered word vectors, per model and process."""

_END = b"</s>"
_LABEL = b"__label__"
_ROWS_AT_ONCE = 1 << 11
_SEED, _PRIME, _MASK = 2166136261, 16777619, (1 << 32) - 1
# fastText's FNV-1a takes bytes as signed.
_WIDENED = [byte if byte < 128 else byte | 0xFFFFFF00 for byte in range(256)]

_open_models: "WeakValueDictionary[Any, FastTextModel]" = WeakValueDictionary()


def open_model(path: Path) -> "FastTextModel":
    """One object per file, so that splits and processors share what it remembers."""
    key = path.resolve(), signature(path)
    return _open_models.get(key) or _open_models.setdefault(key, FastTextModel(path))


class _Memory:
    """The vectors of the words seen lately, with what each weighs in a sentence."""

    def __init__(self, capacity: int, dim: int) -> None:
        self.slots: dict[bytes, int] = {}
        self.vectors = np.empty((capacity, dim), np.float32)
        self.table = torch.from_numpy(self.vectors)
        self.weights = np.empty(capacity, np.float32)
        self.shares = np.empty(capacity, np.float32)


class FastTextModel:
    """Stands in for the object that `fasttext.load_model` returns. Methods that it lacks go to that object."""

    def __init__(self, path: Path) -> None:
        self.file = FastTextFile(path)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        # A remembered word costs its vector and about 150 bytes of bookkeeping.
        self._capacity = max(MOST_REMEMBERED_BYTES // (4 * self.file.dim + 150), 1)
        self._memory = _Memory(0, self.file.dim)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_model, (self.file.path,)

    @cached_property
    def library_model(self) -> Any:
        import fasttext

        with contextlib.redirect_stderr(io.StringIO()):  # It prints a note about its own return type.
            return fasttext.load_model(str(self.file.path))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("file", "library_model"):
            raise AttributeError(name)
        return getattr(self.library_model, name)

    def __getitem__(self, word: str) -> np.ndarray:
        return self.get_word_vector(word)

    def __contains__(self, word: str) -> bool:
        return word in self.library_model

    def get_dimension(self) -> int:
        return int(self.file.dim)

    def get_word_vector(self, word: str) -> np.ndarray:
        return self.word_vectors([word])[0].numpy()

    def get_sentence_vector(self, text: str) -> np.ndarray:
        return self.sentence_vectors([text]).numpy()[0]

    def word_vectors(self, words: Sequence[str]) -> torch.Tensor:
        if self.file.quantised:
            return self._stacked([self.library_model.get_word_vector(word) for word in words])
        with self._lock:
            memory, slots = self._remember([word.encode(errors="surrogatepass") for word in words])
            return torch.from_numpy(memory.vectors[slots])

    def token_vectors(self, tokens: Sequence[str]) -> torch.Tensor:
        """For each token, the mean over its parts between single spaces."""
        if " " not in "".join(tokens):
            return self.word_vectors(tokens)
        parts = [token.split(" ") for token in tokens]
        return _means(self.word_vectors(list(chain.from_iterable(parts))), list(map(len, parts)))

    def sentence_vectors(self, texts: Sequence[str]) -> torch.Tensor:
        """As fastText's, but a newline or `</s>` does not end the sentence."""
        sentences = (
            [self._split(text) for text in texts]
            if self.file.supervised
            else [text.encode("utf-8", "surrogatepass").split() for text in texts]
        )
        if self.file.quantised:
            lines = (b" ".join(words[: -1 if self.file.supervised else None]) for words in sentences)
            return self._stacked([self.library_model.get_sentence_vector(s.decode(errors="replace")) for s in lines])

        bounds = np.fromiter(accumulate(map(len, sentences), initial=0), np.int64, len(sentences) + 1)
        with self._lock:
            memory, slots = self._remember(list(chain.from_iterable(sentences)))
            sums = _weighted_sums(memory.table, slots, bounds, memory.weights[slots])
            running = np.zeros(len(slots) + 1)
            np.cumsum(memory.shares[slots], dtype=np.float64, out=running[1:])
        running = running[bounds]
        shares = running[1:] - running[:-1]
        values = sums.numpy()
        if self.file.supervised and self.file.word_ngrams > 1:
            for i, words in enumerate(sentences):
                rows = self._word_ngram_rows(words)
                values[i] += self._sum_of(rows)
                shares[i] += len(rows)
        values /= np.maximum(shares, 1, dtype=np.float32)[:, None]
        return sums

    def _split(self, text: str) -> list[bytes]:
        """A supervised model also splits at NUL, and sees an end token after the last word."""
        words = text.encode("utf-8", "surrogatepass").replace(b"\0", b" ").split()
        return [*(word for word in words if word != _END), _END]

    def _stacked(self, vectors: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.array(vectors, np.float32).reshape(-1, self.file.dim))

    def _remember(self, words: list[bytes]) -> tuple[_Memory, np.ndarray]:
        """A memory that holds all these words, and where each lies in it."""
        memory = self._memory
        try:
            return memory, np.fromiter(map(memory.slots.__getitem__, words), np.int64, len(words))
        except KeyError:
            new = [word for word in dict.fromkeys(words) if word not in memory.slots]
        if len(memory.slots) + len(new) > len(memory.vectors):
            # Forgetting everything is cheap, as the frequent words come straight back.
            new = list(dict.fromkeys(words))
            memory = _Memory(max(self._capacity, len(new)), self.file.dim)
            if len(new) <= self._capacity:
                self._memory = memory
        self._learn(memory, new)
        return memory, np.fromiter(map(memory.slots.__getitem__, words), np.int64, len(words))

    def _learn(self, memory: _Memory, words: list[bytes]) -> None:
        ids = self.file.word_ids(words)
        rows = [self._subword_rows(word, word_id) for word, word_id in zip(words, ids, strict=True)]
        first = len(memory.slots)
        fresh = slice(first, first + len(words))
        vectors = memory.vectors[fresh]
        for start, group in _groups(rows):
            if len(group) == 1:  # perhaps a whole paragraph without spaces
                vectors[start] = self._sum_of(group[0]) / max(len(group[0]), 1)
            else:
                gathered = torch.from_numpy(self.file.rows(list(chain.from_iterable(group))))
                vectors[start : start + len(group)] = _means(gathered, list(map(len, group))).numpy()
        if self.file.supervised:  # the mean over all the rows of all the words
            counts = [0 if self._is_label(w, i) else len(r) for w, i, r in zip(words, ids, rows, strict=True)]
            memory.weights[fresh] = memory.shares[fresh] = counts
        else:  # the mean over the words' unit vectors
            norms = np.sqrt(np.square(vectors).sum(axis=1))
            memory.shares[fresh] = norms > 0
            memory.weights[fresh] = memory.shares[fresh] / np.where(norms > 0, norms, 1)
        memory.slots.update(zip(words, range(fresh.start, fresh.stop), strict=True))

    def _sum_of(self, rows: list[int]) -> np.ndarray:
        total = np.zeros(self.file.dim, np.float32)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            block = self.file.rows(rows[start : start + _ROWS_AT_ONCE])
            block[0] += total  # One running sum, which rounds as fastText's does.
            total = block.sum(axis=0)
        return total

    def _is_label(self, word: bytes, word_id: int) -> bool:
        return word_id >= self.file.words if word_id >= 0 else word.startswith(_LABEL)

    def _subword_rows(self, word: bytes, word_id: int) -> list[int]:
        """The word's own row, if it has one, and those of its character n-grams."""
        file = self.file
        rows = [word_id] if 0 <= word_id < file.words + file.buckets else []
        if word == _END or file.max_n <= 0:
            return rows
        marked = b"<" + word + b">"
        values = [_WIDENED[byte] for byte in marked]
        # Continuation bytes of UTF-8 start no character.
        starts = [i for i, byte in enumerate(marked) if byte & 0xC0 != 0x80]
        characters = [values[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
        offset, buckets, last = file.words, file.buckets, len(characters) - 1
        for i in range(last + 1):
            code = _SEED
            shortest = max(file.min_n, 2) if i in (0, last) else file.min_n
            for length, character in enumerate(characters[i : i + file.max_n], 1):
                for value in character:
                    code = (code ^ value) * _PRIME & _MASK
                if length >= shortest:
                    rows.append(offset + code % buckets)
        return rows

    def _word_ngram_rows(self, words: list[bytes]) -> list[int]:
        ids = self.file.word_ids(words)
        codes = [_signed_hash(word) for word, i in zip(words, ids, strict=True) if not self._is_label(word, i)]
        rows = []
        for i, code in enumerate(codes):
            for following in codes[i + 1 : i + self.file.word_ngrams]:
                code = (code * 116049371 + following) % (1 << 64)
                rows.append(self.file.words + code % self.file.buckets)
        return rows


def _signed_hash(word: bytes) -> int:
    code = _SEED
    for byte in word:
        code = (code ^ _WIDENED[byte]) * _PRIME & _MASK
    return code - (code >> 31 << 32)


def _groups(rows: list[list[int]]) -> Iterator[tuple[int, list[list[int]]]]:
    """Runs of words whose rows are few enough to copy at once, each with the number of its first word."""
    start, total = 0, 0
    for i, word_rows in enumerate(rows):
        if i > start and total + len(word_rows) > _ROWS_AT_ONCE:
            yield start, rows[start:i]
            start, total = i, 0
        total += len(word_rows)
    yield start, rows[start:]


def _weighted_sums(
    table: torch.Tensor, slots: np.ndarray, bounds: np.ndarray, weights: np.ndarray | None = None
) -> torch.Tensor:
    """For each pair of neighbouring `bounds`, the sum of the rows of `table` that `slots` names between them."""
    scales = None if weights is None else torch.from_numpy(weights)
    bags = torch.from_numpy(slots), torch.from_numpy(bounds)
    return torch.embedding_bag(table, *bags, False, 0, False, scales, True)[0]


def _means(rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
    sums = _weighted_sums(rows, np.arange(len(rows)), np.cumsum([0, *counts]))
    return sums.div_(torch.tensor(counts, device="cpu").clamp(min=1)[:, None])


def _forget_after_fork() -> None:
    """Another thread may have been in the middle of a change."""
    for model in list(_open_models.values()):
        if model._lock.locked():
            model._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
