"""Building word and answer vocabularies from what a dataset's members look up."""
