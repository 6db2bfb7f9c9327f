"""A channel is a value that every token has: its id, whether it is trained, and so on."""

from varprep.base.frozen import frozen

IDS, MASK = "ids", "mask"
ID_TYPES = ("uint8", "uint16", "int32")


@frozen
class Channel:
    name: str
    dtype: str
    """A NumPy type's name."""
    size: int | None = None
    """How many numbers each token has, if it has a list of them."""
    default: float = 0
    """The value of tokens that were stored without this channel."""


TRAINED = Channel(MASK, "bool", default=1)
WEIGHTS = Channel("token_weights", "float32", default=1)
"""The example's weight times the message's. It counts only where the token is trained, and is above 0 there."""


def id_channel(vocab_size: int) -> Channel:
    """Ids in the narrowest type for a vocabulary. Only rendered shards widen them, to int32."""
    return Channel(IDS, "uint8" if vocab_size <= 2**8 else "uint16" if vocab_size <= 2**16 else "int32")
