"""Datasets, and loaders over them."""

if __name__ == "datasets":
    raise ImportError(
        "`import datasets` found the folder of that name in mmproc's clone, and not Hugging Face's package. "
        "Start Python in another folder, or as `python -P`."
    )

from .dataset import BaseDataset, BatchTransform, Mix, attach_processors, build_dataset
from .loading import Collator, Loader, build_loader
from .sampling import BatchSampler

__all__ = ["BaseDataset", "BatchSampler", "BatchTransform", "Collator", "Loader", "Mix"]
__all__ += ["attach_processors", "build_dataset", "build_loader"]
