"""Source and target text, as eole prepares it."""

from .chain import reverse_chain

__all__ = ["reverse_chain"]
