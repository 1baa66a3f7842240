"""mmproc: from a YAML block to training batches of text and images.

The names here are imported when they are first used, so `import mmproc` and `mmproc --help` do not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmproc.core.errors import BadSample, ConfigError, DataError, MMProcError, ProcessorError
from mmproc.core.registry import registry

if TYPE_CHECKING:
    from mmproc.core.build import build_processor
    from mmproc.core.config import load_config
    from mmproc.core.sample import Sample, SampleList, collate
    from mmproc.core.stats import Stats
    from mmproc.core.structured import (
        Flat,
        Indices,
        Padded,
        Permutation,
        RangeSample,
        Sequences,
        Shuffle,
        TensorData,
        uncollate,
    )
    from mmproc.datasets import attach_processors, build_dataset, build_loader, load_bundle, save_bundle
    from mmproc.datasets.exports.writing import export_dataset
    from mmproc.processors import as_transform

_HOMES = {
    "mmproc.core.build": ("build_processor",),
    "mmproc.core.config": ("load_config",),
    "mmproc.core.sample": ("Sample", "SampleList", "collate"),
    "mmproc.core.stats": ("Stats",),
    "mmproc.core.structured": (
        "Flat",
        "Indices",
        "Padded",
        "Permutation",
        "RangeSample",
        "Sequences",
        "Shuffle",
        "TensorData",
        "uncollate",
    ),
    "mmproc.datasets": ("attach_processors", "build_dataset", "build_loader", "load_bundle", "save_bundle"),
    "mmproc.datasets.exports.writing": ("export_dataset",),
    "mmproc.processors": ("as_transform",),
}

__all__ = [
    "BadSample",
    "ConfigError",
    "DataError",
    "Flat",
    "Indices",
    "MMProcError",
    "Padded",
    "Permutation",
    "ProcessorError",
    "RangeSample",
    "Sample",
    "SampleList",
    "Sequences",
    "Shuffle",
    "Stats",
    "TensorData",
    "as_transform",
    "attach_processors",
    "build_dataset",
    "build_loader",
    "build_processor",
    "collate",
    "export_dataset",
    "load_bundle",
    "load_config",
    "registry",
    "save_bundle",
    "uncollate",
]

registry.add_built_ins("mmproc.processors")


def __getattr__(name: str) -> Any:
    if name in ("datasets", "processors"):
        return import_module(f"mmproc.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("mmproc")
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'mmproc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
