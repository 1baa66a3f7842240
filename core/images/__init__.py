"""Decoding image files. Datasets and processors both use it."""
