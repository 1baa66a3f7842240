"""Images with detection targets."""
