"""For callers that don't use `checked_batch` yet."""

from varprep.verification.checked_batch import CheckedBatch as Sheet

__all__ = ["Sheet"]
