"""The keys of a dataset entry, and how a split chooses among them."""
