"""Random splits from a SentencePiece model, by the library's own laws.

The library salts its seed in each process, so its draws would differ in a spawned worker and after a resume.
"""

import math
from bisect import bisect
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from mmproc.core.rng import SampleRng
from .subwords import Span

_SPACE = "▁"
_REMEMBERED = 1 << 16

Symbols = tuple[tuple[str, ...], ...]
"""A word while it is merged. A symbol is one piece, or the parts of one that the vocabulary forbids."""
Merging = tuple[Symbols, frozenset[tuple[int, str]]]
"""With the merges that were dropped, by their place in the word and their result."""


class PieceSampler:
    def __init__(self, model: Any, description: Any, nbest: int, alpha: float) -> None:
        self._model, self._nbest, self._alpha = model, nbest, alpha
        self._is_bpe = description.trainer_spec.model_type == description.trainer_spec.BPE
        self._scores = {entry.piece: entry.score for entry in description.pieces if entry.type == entry.NORMAL}
        self._forbidden = {entry.piece: entry.score for entry in description.pieces if entry.type == entry.UNUSED}
        self._longest = max(map(len, self._scores))
        self._by_word = not any(_SPACE in piece[1:] for piece in self._scores)
        self._lattice = lru_cache(_REMEMBERED)(self._find_lattice)
        self._next_merge = lru_cache(_REMEMBERED)(self._find_next_merge)

    def sample(self, text: str, best: list[str], rng: SampleRng) -> list[str]:
        """Another split of the same characters as `best`, which is the model's split of `text`."""
        if self._nbest > 1 and not self._is_bpe:
            return self._one_of_the_best(text, rng) if best else best
        split = self._merge_with_dropout if self._is_bpe else self._walk_lattice
        pieces: list[str] = []
        for word, is_ordinary in self._words(best):
            pieces += split(word, rng.random) if is_ordinary else [word]
        return pieces

    def _words(self, pieces: list[str]) -> Iterator[tuple[str, bool]]:
        """What can be split on its own. Unknown characters, bytes and the user's symbols stay as they are."""
        word = ""
        for piece in pieces:
            is_ordinary = piece in self._scores
            if word and (not is_ordinary or (self._by_word and piece[0] == _SPACE)):
                yield word, True
                word = ""
            if is_ordinary:
                word += piece
            else:
                yield piece, False
        if word:
            yield word, True

    def _one_of_the_best(self, text: str, rng: SampleRng) -> list[str]:
        splits = self._model.nbest_encode(text, nbest_size=self._nbest, out_type=str)
        scores = [self._alpha * sum(self._scores.get(piece, 0) for piece in split) for split in splits]
        return splits[bisect(_odds(scores)[0], rng.random())]

    def _walk_lattice(self, word: str, uniform: Callable[[], float]) -> list[str]:
        lattice, pieces, start = self._lattice(word), [], 0
        while start < len(word):
            options, odds = lattice[start]
            pieces.append(piece := options[bisect(odds, uniform()) if odds else 0])
            start += len(piece)
        return pieces

    def _find_lattice(self, word: str) -> dict[int, tuple[list[str], list[float]]]:
        """For each place in the word: the pieces that can start there, and the odds of all the splits behind each."""
        lattice, totals = {}, {len(word): 0.0}
        for start in reversed(range(len(word))):
            ends = range(start + 1, min(start + self._longest, len(word)) + 1)
            if options := [word[start:end] for end in ends if end in totals and word[start:end] in self._scores]:
                odds, totals[start] = _odds([self._alpha * self._scores[p] + totals[start + len(p)] for p in options])
                lattice[start] = options, odds
        return lattice

    def _merge_with_dropout(self, word: str, uniform: Callable[[], float]) -> list[str]:
        state: Merging = tuple(zip(word)), frozenset()
        while outcomes := self._next_merge(state):
            state = outcomes[uniform() < self._alpha]
        return [piece for symbol in state[0] for piece in symbol]

    def _find_next_merge(self, state: Merging) -> tuple[Merging, Merging] | None:
        """The state if the best merge is made, and if it is dropped. None if there is none left."""
        symbols, dropped = state
        texts = list(map("".join, symbols))
        candidates = [
            (-score, position, start, merged)
            for position, (start, pair) in enumerate(zip(accumulate(map(len, texts)), pairwise(texts), strict=False))
            if (score := self._scores.get(merged := "".join(pair), self._forbidden.get(merged))) is not None
            and (start, merged) not in dropped
        ]
        if not candidates:
            return None
        _, position, start, merged = min(candidates)
        symbol = (merged,) if merged in self._scores else symbols[position] + symbols[position + 1]
        made = (*symbols[:position], symbol, *symbols[position + 2 :])
        return (made, dropped), (symbols, dropped | {(start, merged)})


def _odds(logs: list[float]) -> tuple[list[float], float]:
    """From log weights: the bounds between the options on a line from 0 to 1, and the log of their sum."""
    top = max(logs)
    *bounds, total = accumulate(math.exp(log - top) for log in logs)
    return [bound / total for bound in bounds], top + math.log(total)


def resplit_spans(pieces: list[str], spans: list[Span], others: list[str]) -> list[Span]:
    """The spans of `others`, which spell what `pieces` do.

    Characters are counted back from a piece's end, since its leading space may stand for any number of them.
    """
    places = [
        end - back if end - back > start else start
        for piece, (start, end) in zip(pieces, spans, strict=True)
        for back in range(len(piece), 0, -1)
    ]
    places.append(spans[-1][1] if spans else 0)
    return list(pairwise(places[cut] for cut in accumulate(map(len, others), initial=0)))
