"""The format of an export: a folder of Parquet shards that hold processed samples."""
