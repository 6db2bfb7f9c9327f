"""The errors that varprep raises on purpose. Each message is one line: the place, the cause and the way out."""


class VarprepError(Exception):
    """Bad data, or something missing or broken around the run. A stage exits with status 1."""


class UsageError(VarprepError):
    """A wrong call: an option's value, or options that don't go together. The command exits with status 2."""


class RecordError(VarprepError):
    """One record can't be used. Whoever knows the file and the line adds them to the message."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        """A few fixed words, such as "broken JSON", under which the ledger counts the record."""
        self.message = message

    def __str__(self) -> str:
        return self.message
