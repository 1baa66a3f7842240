"""Word alignments: Pharaoh text such as `0-0 1-2`, or a list of pairs."""

import operator
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ...core.errors import BadSample

Link = tuple[int, int]
Moves = Iterable[tuple[int, int]]
"""Pairs of a token's old position and a new one. A token that is gone has none, and one that is split has several."""

_LINK = re.compile(r"([0-9]+)-([0-9]+)")
_CAUSE = "bad alignment"


@lru_cache(maxsize=1 << 16)
def _parsed(text: str) -> Link:
    if not (match := _LINK.fullmatch(text)):
        raise BadSample(f"the alignment has {text!r:.40}, which is no link such as 0-1", _CAUSE)
    return int(match[1]), int(match[2])


@lru_cache(maxsize=1 << 16)
def _written(link: Link) -> str:
    return f"{link[0]}-{link[1]}"


def _links(alignment: Any) -> list[Link]:
    if isinstance(alignment, str):
        return list(map(_parsed, alignment.split()))
    try:
        return [(operator.index(source), operator.index(target)) for source, target in alignment]
    except (TypeError, ValueError):
        raise BadSample(
            f"the alignment must be text such as '0-0 1-2', or pairs of whole numbers, not {alignment!r:.80}", _CAUSE
        ) from None


def realigned(alignment: Any, lengths: dict[str, int], moves: dict[str, Moves]) -> Any:
    """The alignment after these moves, as text if it was text. `lengths` are the sides' before the moves."""
    links = _links(alignment)
    for side, positions in zip(("src", "tgt"), zip(*links, strict=True), strict=False):
        if side in lengths and not 0 <= min(positions) <= max(positions) < lengths[side]:
            wrong = min(positions) if min(positions) < 0 else max(positions)
            raise BadSample(
                f"the alignment names token {wrong} of `{side}`, which has {lengths[side]}. Links count from 0.", _CAUSE
            )
    if not moves:
        return alignment
    if "src" in moves:
        places = _places(moves["src"], lengths["src"])
        links = [(new, target) for source, target in links for new in places[source]]
    if "tgt" in moves:
        places = _places(moves["tgt"], lengths["tgt"])
        links = [(source, new) for source, target in links for new in places[target]]
    distinct = dict.fromkeys(links)
    return " ".join(map(_written, distinct)) if isinstance(alignment, str) else list(distinct)


def _places(moves: Moves, length: int) -> list[tuple[int, ...]]:
    places: list[tuple[int, ...]] = [()] * length
    for old, new in moves:
        places[old] += (new,)
    return places
