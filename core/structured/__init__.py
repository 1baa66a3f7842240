"""Ragged, nested and index-carrying samples: the field types, and the dataclasses that hold them."""

from .data import TensorData
from .flat import Flat, Indices
from .padded import Padded
from .seeded import Permutation, RangeSample, Shuffle
from .sequences import Sequences
from .splitting import uncollate

__all__ = ["Flat", "Indices", "Padded", "Permutation", "RangeSample", "Sequences", "Shuffle", "TensorData", "uncollate"]
