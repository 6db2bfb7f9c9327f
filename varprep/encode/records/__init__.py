"""Recognises the shape of the records, and reads their fields and messages."""
