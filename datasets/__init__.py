"""Datasets, and loaders over them."""

if __name__ == "datasets":
    raise ImportError(
        "`import datasets` found the folder of that name in mmproc's clone, and not Hugging Face's package. "
        "Start Python in another folder, or as `python -P`."
    )

from .dataset.base import BaseDataset
from .dataset.build import attach_processors, build_dataset
from .dataset.mix import Mix
from .dataset.transform import BatchTransform
from .loading.assembly import Collator
from .loading.build import build_loader
from .loading.loader import Loader
from .sampling.batch_sampler import BatchSampler

__all__ = ["BaseDataset", "BatchSampler", "BatchTransform", "Collator", "Loader", "Mix"]
__all__ += ["attach_processors", "build_dataset", "build_loader"]
