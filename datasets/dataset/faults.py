"""Bad samples that `on_error: skip` leaves out: logging them, and stopping when there are too many."""

import logging
from collections.abc import Sequence

from mmproc.core.errors import DataError
from mmproc.core.stats import Stats

logger = logging.getLogger("mmproc")


def report_faults(new: Sequence[str], total: int, limit: int) -> None:
    """Log the samples that were just skipped, and stop if there have been too many."""
    for fault in new:
        logger.warning("Skipped %s", fault)
    if new and total > limit:
        raise DataError(f"{total:,} samples were skipped, more than `max_errors` ({limit:,}). The last: {new[-1]}")


def nothing_left(stats: Stats) -> DataError:
    if not stats.read:
        return DataError("the dataset has no samples")
    causes = ", ".join(f"{count:,} by {member!r}" for member, count in stats.dropped.items())
    example = f". The first fault: {stats.faults[0]}" if stats.faults else ""
    return DataError(f"all {stats.read:,} samples were dropped: {causes}{example}")
