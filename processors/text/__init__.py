"""Text to tokens, indices and vectors."""

from . import caption, evalai, phoc  # noqa: F401 (registers them)
