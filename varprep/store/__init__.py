"""What a dataset is, in memory, in a folder and in a pipe."""
