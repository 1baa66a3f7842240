"""From the characters of the assistant's turns to the tokens that are trained."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Sequence
from itertools import pairwise

import numpy as np

from mmproc.core.errors import BadSample
from .template import Span

_MAX_MERGED_TOKENS = 2


def trained_tokens(
    ids: Sequence[int], offsets: Sequence[Sequence[int]], spans: list[Span], added: Container[int]
) -> np.ndarray:
    """For each token, whether it holds a character of one of the `spans`. `added` has the ids of special tokens."""
    trained = np.zeros(len(ids), bool)
    count = len(ids)
    while count and not offsets[count - 1][1]:  # A token that the tokenizer appends has no characters.
        count -= 1
    for start, stop, blank in spans:
        first = bisect_right(offsets, start, hi=count, key=lambda offset: offset[1])
        last = bisect_left(offsets, stop, hi=count, key=lambda offset: offset[0])
        if first < last and offsets[first][0] < start and ids[first] in added:
            first += 1  # The token before the turn has swallowed the answer's leading blanks.
        if blank and 0 < last < count and offsets[last - 1][1] <= stop and offsets[last][1] <= stop + blank:
            last += 1
        trained[first:last] = True
    return trained


def after_expansion(
    ids: np.ndarray, trained: np.ndarray, mark_id: int | None, expanded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where the `trained` tokens of `ids` lie once each picture's token is `expanded`, and the pictures before each.

    The stretches between pictures keep their tokens, apart from those at their ends, which may merge with a picture's.
    """
    places, pictures, limit, haystack = [], [], len(expanded), _as_text(expanded)
    bounds = [-1, *np.flatnonzero(ids == mark_id).tolist(), len(ids)]
    for number, (before, after) in reversed(list(enumerate(pairwise(bounds)))):
        own = np.flatnonzero(trained[before + 1 : after]) + before + 1
        for margin in range(_MAX_MERGED_TOKENS + 1):
            start, stop = min([before + 1 + margin, *own[:1]]), max([after - margin, *own[-1:] + 1])
            if (found := haystack.rfind(_as_text(ids[start:stop]), 0, limit)) >= 0:
                places.append(own + found - start)
                pictures.append(np.full(len(own), number))
                limit = found
                break
        else:
            if len(own):
                raise BadSample("the model's processor changes the assistant's text", "refused by the processor")
    return np.concatenate(places[::-1]), np.concatenate(pictures[::-1])


def _as_text(ids: np.ndarray) -> str:
    """A character for each id, since strings can be searched quickly."""
    return ids.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
