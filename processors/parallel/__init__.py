"""Source and target text, as eole prepares it."""

from . import affixes, bart, clean, filters, huggingface, noise, sentencepiece  # noqa: F401 (registers them)
from .chain import check_chain, reverse_chain

__all__ = ["check_chain", "reverse_chain"]
