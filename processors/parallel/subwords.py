"""What the subword tokenizers share."""

import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mmproc.core.errors import DataError
from mmproc.core.text import WORD
from .alignment import Places
from .sides import Side, SideProcessor, tokens_of

Span = tuple[int, int]


class SubwordTokenizer(SideProcessor):
    """Splits each side into a list of pieces. A link between two words becomes links between all their pieces."""

    count_tokens = None  # type: ignore[assignment]
    """`mmproc check` has the counters `words` and `subwords`, and need not split each text twice."""

    def reverse(self, prediction: Any, side: str = "tgt") -> str:
        """The text of one prediction: its pieces, as a list or with spaces between them, or their ids."""
        ids = ids_of(prediction)
        return self._decode_pieces(tokens_of(prediction), side) if ids is None else self._decode_ids(ids, side)

    def _decode_pieces(self, pieces: list[str], side: str) -> str:
        raise NotImplementedError

    def _decode_ids(self, ids: list[int], side: str) -> str:
        raise NotImplementedError


def ids_of(prediction: Any) -> list[int] | None:
    """None for a prediction of text or tokens."""
    values = prediction.tolist() if hasattr(prediction, "tolist") else prediction
    if isinstance(values, str) or (isinstance(values, list | tuple) and all(isinstance(v, str) for v in values)):
        return None
    try:
        return list(map(operator.index, values))
    except TypeError:
        raise DataError(f"one prediction is a string, or a list of tokens or of ids, not {values!r:.80}") from None


def check_ids(ids: list[int], size: int) -> None:
    for wrong in (number for number in ids if not 0 <= number < size):
        raise DataError(f"the prediction has the id {wrong}, but the vocabulary has {size} entries")


def count_split(value: Side, pieces: list[str], counts: Counter[str]) -> None:
    counts["words"] += len(tokens_of(value))
    counts["subwords"] += len(pieces)


def piece_places(value: Side, spans: Sequence[Span], first: int = 0) -> Places:
    """Each word's pieces, from where the pieces lie in the side's text. `first` is the position of the first one.

    A piece that is only a space belongs to the word after it.
    """
    if isinstance(value, str):
        words = [word.span() for word in WORD.finditer(value)]
    else:
        words, start = [], 0
        for length in map(len, value):
            words.append((start, start + length))
            start += length + 1
    starts = [start for start, _ in spans]
    places, done = [], 0
    for start, end in words:
        while done and spans[done - 1][1] > start:  # That piece reaches into this word too.
            done -= 1
        places.append(range(first + done, first + (done := bisect_left(starts, end, done))))
    return places
