"""Boxes and region features."""

from . import boxes, features  # noqa: F401 (registers them)
