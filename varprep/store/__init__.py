"""Reads and writes datasets. `open_store` gives the `Store` through which all reading goes, and `save` writes."""
