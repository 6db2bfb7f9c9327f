"""Finding and loading a tokenizer, and turning text into ids with it."""
