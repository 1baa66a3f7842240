"""Images with detection targets."""

from . import chains, steps  # noqa: F401 (registers them)
