"""The data model: examples and their kinds, tokens, rows, runs, sources, the manifest and the ledger."""
