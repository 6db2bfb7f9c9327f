"""What a dataset is while a stage works on it: tokens, pieces, the manifest and the ledger."""
