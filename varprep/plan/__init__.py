"""Plans: pure NumPy functions from lengths to integers. Nothing here reads a token or a file."""
