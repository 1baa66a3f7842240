"""Adapters for other frameworks. Each is an optional extra, and is imported only when it is asked for."""
