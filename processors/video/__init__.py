"""Video and audio clips."""

from . import audio, chain, clips  # noqa: F401 (registers them)
