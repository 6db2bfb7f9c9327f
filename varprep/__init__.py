"""varprep."""
