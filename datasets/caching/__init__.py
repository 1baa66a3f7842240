"""The disk cache of decoded pixels and of results that cannot change."""
