"""Running an epoch: workers, batches, counts and resuming."""
