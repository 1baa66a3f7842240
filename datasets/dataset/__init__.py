"""Our dataset class, and the one interface through which any dataset is read."""

from .base import BaseDataset
from .build import attach_processors, build_dataset
from .members import Members
from .protocol import WHOLE, DatasetView, LeafView, chunk_of, files_of_processors, short_digest, with_named_parts
from .reader import REPEAT, KeepFiles, nothing_left, own_copy, report_faults, tag_repeats
from .transform import BatchTransform
from .views import Mix, hazard_in, unwrap
