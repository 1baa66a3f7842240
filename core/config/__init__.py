"""YAML configs, and the typed params that they are checked against."""
