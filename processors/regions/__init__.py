"""Boxes and region features."""
