"""Processors that run on a collated batch."""

from . import masking, mixing, tuples  # noqa: F401 (registers them)
