"""Looking at a dataset and checking it. Nothing here writes one."""
