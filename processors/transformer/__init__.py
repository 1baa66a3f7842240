"""Transformer tokenizers and encoders."""
