"""Rows with images as a model takes them: with pixels, and with the positions that the model gives to images."""
