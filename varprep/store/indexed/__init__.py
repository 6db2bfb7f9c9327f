"""The indexed and linked layouts: each token once in token files, and a plan that says which go in which row."""
