"""Our dataset class, and the one interface through which any dataset is read."""

from .base import BaseDataset
from .build import attach_processors, build_dataset
from .members import Members
from .mix import Mix
from .protocol import (
    CONTENT,
    WHOLE,
    DatasetView,
    LeafView,
    chunk_of,
    files_of_processors,
    short_digest,
    with_named_parts,
)
from .reader import KeepFiles, nothing_left, report_faults
from .seeding import REPEAT, DistinctIndices, MeasuredIndices, tag_repeats
from .transform import BatchTransform
from .views import Drawn, hazard_in, round_seeding, unwrap
