"""Datasets as files: the three layouts, the pipe, each trainer's columns, and exports."""
