"""Datasets, and loaders over them."""

if __name__ == "datasets":
    raise ImportError(
        "`import datasets` found the folder of that name in mmproc's clone, and not Hugging Face's package. "
        "Start Python in another folder, or as `python -P`."
    )

from .base import BaseDataset
from .build import attach_processors, build_dataset
from .bundles.bundle import Bundle, load_bundle
from .bundles.saving import save_bundle
from .loading.batching import Collator
from .loading.build import build_loader
from .loading.loader import Loader
from .loading.schedule import BatchSampler
from .mixing import Mix
from .transform import BatchTransform

__all__ = [
    "BaseDataset",
    "BatchSampler",
    "BatchTransform",
    "Bundle",
    "Collator",
    "Loader",
    "Mix",
    "attach_processors",
    "build_dataset",
    "build_loader",
    "load_bundle",
    "save_bundle",
]
