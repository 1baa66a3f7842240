"""Word alignments: Pharaoh text such as `0-0 1-2`, or a list of pairs."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mmproc.core.errors import BadSample
from mmproc.processors.text.word_cache import WordCache

Link = tuple[int, int]
Places = Sequence[Sequence[int]]
"""For each old token, its new positions: none if it is gone, and several if it is split."""
Moves = Callable[[], Places]
"""Computes the new positions. It is a function because only a sample with an alignment needs them."""

_LINK = re.compile(r"([0-9]+)-([0-9]+)")
_CAUSE = "bad alignment"


def _parse(text: str) -> Link:
    if not (match := _LINK.fullmatch(text)):
        raise BadSample(f"the alignment has {text!r:.40}, which is not a link such as 0-1", _CAUSE)
    return int(match[1]), int(match[2])


# A corpus uses the same few thousand links over and over.
_parsed = WordCache(_parse).__getitem__
_written = WordCache(lambda link: f"{link[0]}-{link[1]}").__getitem__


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
    """The alignment after `moves`, as text if it was text. `lengths` has each side's length before the moves."""
    links = _links(alignment)
    for side, positions in zip(("src", "tgt"), zip(*links, strict=True), strict=False):
        if side in lengths and not 0 <= min(positions) <= max(positions) < lengths[side]:
            wrong = min(positions) if min(positions) < 0 else max(positions)
            raise BadSample(
                f"the alignment names token {wrong} of `{side}`, which has {lengths[side]}. Links count from 0.", _CAUSE
            )
    if not moves:
        return alignment
    if len(moves) == 2:
        sources, targets = moves["src"](), moves["tgt"]()
        links = [(new, other) for source, target in links for new in sources[source] for other in targets[target]]
    elif "src" in moves:
        sources = moves["src"]()
        links = [(new, target) for source, target in links for new in sources[source]]
    else:
        targets = moves["tgt"]()
        links = [(source, new) for source, target in links for new in targets[target]]
    distinct = dict.fromkeys(links)
    return " ".join(map(_written, distinct)) if isinstance(alignment, str) else list(distinct)


def places_from(origins: Iterable[Iterable[int]], length: int) -> Places:
    """The new positions of `length` old tokens. `origins` has the old positions that each new token stands for."""
    places: list[tuple[int, ...]] = [()] * length
    for new, olds in enumerate(origins):
        for old in olds:
            places[old] += (new,)
    return places
