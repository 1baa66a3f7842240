"""Source and target text, as eole prepares it."""
