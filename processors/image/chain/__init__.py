"""Transform lists: building the steps, and planning which of them run as one pass."""
