"""Datasets, and loaders over them."""

from .base import BaseDataset
from .build import attach_processors, build_dataset
from .loading.batching import Collator
from .loading.build import build_loader
from .loading.loader import Loader
from .loading.schedule import BatchSampler
from .mixing import Mix

__all__ = [
    "BaseDataset",
    "BatchSampler",
    "Collator",
    "Loader",
    "Mix",
    "attach_processors",
    "build_dataset",
    "build_loader",
]
