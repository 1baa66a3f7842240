"""Text to tokens, indices and vectors."""
