"""Video and audio clips."""
