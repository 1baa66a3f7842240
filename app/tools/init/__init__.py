"""`mmproc init`: proposing a config for data that has none. It may guess, since the user reads what it writes."""
