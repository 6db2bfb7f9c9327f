"""Moves datasets between memory, folders and pipes."""
