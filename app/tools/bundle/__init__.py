"""Bundles: a dataset's processors and their files in one folder, to ship with a model."""
