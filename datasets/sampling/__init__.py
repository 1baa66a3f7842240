"""Planning an epoch: which samples go into which batch, on which rank."""
