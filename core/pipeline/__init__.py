"""Running processors in order on a chunk of samples."""
