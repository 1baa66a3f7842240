"""The built-in processors, and the classes to derive your own from. Importing this package registers them."""

from typing import Any

from ..core.build import BatchProcessor
from ..core.params import param
from ..core.processor import KEEP, BaseProcessor, Columns, Padding
from ..core.registry import registry
from . import answers, batch, detection, parallel, regions, transformer, video  # noqa: F401 (registers them)
from .image.adapters import as_transform
from .image.bridge import TorchvisionTransforms
from .image.channels import GrayScaleTo3Channels
from .text.fasttext import FastTextProcessor, FastTextSentenceVectorProcessor
from .text.simple import SimpleProcessor, SimpleSentenceProcessor, SimpleWordProcessor
from .text.vocab import GloVeProcessor, VocabProcessor
from .text.vocabulary import Vocab

__all__ = [
    "KEEP",
    "BaseProcessor",
    "BatchProcessor",
    "Columns",
    "FastTextProcessor",
    "FastTextSentenceVectorProcessor",
    "GloVeProcessor",
    "GrayScaleTo3Channels",
    "Padding",
    "SimpleProcessor",
    "SimpleSentenceProcessor",
    "SimpleWordProcessor",
    "TorchvisionTransforms",
    "Vocab",
    "VocabProcessor",
    "as_transform",
    "param",
]


def __getattr__(name: str) -> Any:
    """Every other built-in can be imported from here too, by the name of its class."""
    for cls in registry.built_in_processors():
        if cls.__name__ == name:
            return cls
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
