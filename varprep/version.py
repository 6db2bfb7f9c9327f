"""The release number. It is part of every cache key, so a new release never reuses an older one's work."""

__version__ = "0.3.0"
