"""How much of a batch is padding, under each way of making batches."""

from typing import NamedTuple

import numpy as np

from mmproc.datasets.sampling import DROPPED, Grouping
from .measuring import FieldLengths
from .survey import Survey

STREAM_BUFFER = 1000
"""The loader's default `shuffle_buffer`, within which it forms a stream's buckets."""


class Waste(NamedTuple):
    """The padding under one `way` of making batches. `how` is the option that selects that way."""

    way: str
    how: str
    share: float
    """The fraction of all positions in the batches that are padding."""


def wastes_of(key: str, found: FieldLengths, survey: Survey, batch_size: int) -> list[Waste]:
    """The padding of the field `key` under each way of making batches. Empty for a field that is never padded."""
    kept, real = np.array(survey.measures.kept, bool), sum(found.lengths)
    is_ragged = len(set(found.lengths)) > 1 and found.unit != "words"
    if len(found.lengths) != kept.sum() or not real or not (found.widths or is_ragged):
        return []
    lengths = np.full(len(kept), DROPPED)
    lengths[kept] = found.lengths
    pool = max(STREAM_BUFFER // batch_size, 1) * batch_size if survey.is_stream else len(lengths)
    wastes, longest = [], ("Padded to the batch's longest", "")
    if len(found.widths) == 1:
        [width], longest = found.widths, ("Cut to the batch's longest", "Collator(dataset, cut_padding=True)")
        wastes.append(Waste(f"Fixed length of {width:,}", "as configured", 1 - real / (width * len(found.lengths))))
    for way, how, bucket_by in ((*longest, None), ("Grouped by length", f"bucket_by={key!r}", key)):
        positions = _positions(lengths, Grouping(batch_size, shuffle=True, bucket_by=bucket_by), pool)
        wastes.append(Waste(way, how, 1 - real / positions))
    return wastes


def _positions(lengths: np.ndarray, grouping: Grouping, pool: int) -> int:
    """The number of positions, padding included, in one epoch of batches that are formed within pools of samples."""
    rng, positions = np.random.default_rng(0), 0
    for order in np.split(rng.permutation(len(lengths)), range(pool, len(lengths), pool)):
        for batch in grouping.batches(order, lengths[order] if grouping.bucket_by else None, rng):
            positions += int((lengths[batch] != DROPPED).sum() * max(lengths[batch].max(), 1))
    return positions
