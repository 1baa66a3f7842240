"""Reading records from files. A record is a dict of plain values."""
