"""Video and audio files, which are decoded with PyAV."""
