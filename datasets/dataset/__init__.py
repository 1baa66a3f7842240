"""Our dataset class, and the one interface through which any dataset is read."""
