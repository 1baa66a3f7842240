"""What the subword tokenizers share."""

import operator
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from ...core.errors import DataError
from .alignment import Moves
from .sides import WORD, Side, SideProcessor, tokens_of

Span = tuple[int, int]


class SubwordTokenizer(SideProcessor):
    """Splits each side into a list of pieces. A link between two words becomes links between all their pieces."""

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


def piece_moves(value: Side, spans: Iterable[Span | None]) -> Moves:
    """From where each piece lies in the side's text; None for a piece that the tokenizer added.

    A piece that is only a space belongs to the word after it.
    """
    if isinstance(value, str):
        words = [word.span() for word in WORD.finditer(value)]
    else:
        starts = accumulate((len(token) + 1 for token in value), initial=0)
        words = [(start, start + len(token)) for token, start in zip(value, starts, strict=False)]
    firsts, ends = [start for start, _ in words], [end for _, end in words]
    for piece, span in enumerate(spans):
        if span is not None and (word := bisect_right(ends, span[0])) < len(words):
            yield word, piece
            if span[1] > ends[word]:
                yield from ((later, piece) for later in range(word + 1, bisect_left(firsts, span[1])))
