"""Exports: a dataset's processed samples as a folder of Parquet shards."""
