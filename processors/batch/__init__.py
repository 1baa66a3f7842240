"""Processors that run on a collated batch."""
