"""What everything else stands on: registry, config, the processor contract, pipelines and batches."""
