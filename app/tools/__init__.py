"""Tools that make something from a dataset: bundles, exports, vocabularies, checks and previews."""
