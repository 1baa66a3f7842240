"""What the subword tokenizers share."""

import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mmproc.core.errors import DataError
from mmproc.core.stats import MarkedTokens
from mmproc.core.text import WORD
from .alignment import Places
from .sides import SIDES, Side, SideProcessor, text_of, tokens_of

Span = tuple[int, int]


class SubwordTokenizer(SideProcessor):
    """Splits each side into a list of pieces. A link between two words becomes links between all their pieces."""

    # `mmproc check` shows the counters `words` and `subwords` instead, so that no text is split twice.
    count_tokens = None  # type: ignore[assignment]

    def mark_tokens(self, item: Mapping[str, Any]) -> list[MarkedTokens]:
        """List the pieces of each side of the sample `item`, and mark those that are unknown or cut off."""
        return [self._mark_side(text_of(item[side]), side) for side in SIDES if item.get(side) is not None]

    def reverse(self, prediction: Any, side: str = "tgt") -> str:
        """Join subwords into plain text again.

        Args:
            prediction: One sequence of pieces, as a list or with spaces between them, or their ids.
            side: `src` or `tgt`. That side's model is used.
        """
        ids = ids_of(prediction)
        return self._decode_pieces(tokens_of(prediction), side) if ids is None else self._decode_ids(ids, side)

    def _mark_side(self, text: str, side: str) -> MarkedTokens:
        raise NotImplementedError

    def _decode_pieces(self, pieces: list[str], side: str) -> str:
        raise NotImplementedError

    def _decode_ids(self, ids: list[int], side: str) -> str:
        raise NotImplementedError


def ids_of(prediction: Any) -> list[int] | None:
    """The prediction as a list of ids, or None if it is text or tokens."""
    values = prediction.tolist() if hasattr(prediction, "tolist") else prediction
    if isinstance(values, str) or (isinstance(values, list | tuple) and all(isinstance(v, str) for v in values)):
        return None
    try:
        return list(map(operator.index, values))
    except TypeError:
        raise DataError(f"one prediction is a string, or a list of tokens or of ids, not {values!r:.80}") from None


def check_ids(ids: list[int], size: int) -> None:
    for number in ids:
        if not 0 <= number < size:
            raise DataError(f"the prediction has the id {number}, but the vocabulary has {size} entries")


def count_split(value: Side, pieces: list[str], counts: Counter[str]) -> None:
    counts["words"] += len(tokens_of(value))
    counts["subwords"] += len(pieces)


def piece_places(value: Side, spans: Sequence[Span], first: int = 0) -> Places:
    """The positions of each word's pieces, from the pieces' `spans` in the text. Positions count from `first`.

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
