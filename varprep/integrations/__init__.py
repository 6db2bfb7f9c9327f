"""Helpers for other libraries. Each module imports its library, and nothing else in varprep imports them."""
