"""Changes to a dataset that several stages make: cutting, packing, merging, removing and planning a run."""
