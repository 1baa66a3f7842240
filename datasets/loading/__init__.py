"""From a dataset to batches: planning an epoch, doing the work in parallel, and keeping count."""
