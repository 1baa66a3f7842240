"""The annotation formats, one to a file. `registry.py` lists them by file suffix."""
