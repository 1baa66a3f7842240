"""`mmproc check`: a pass over a dataset that finds what would spoil a run."""
