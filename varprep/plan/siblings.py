"""The examples that `--train-on each` made of one chat, which a split must not part."""

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.errors import VarprepError


def split_keys(hashes: Ints, examples: Ints, siblings: Ints) -> Ints:
    """What `hold_out` groups the pieces by, in place of their hashes."""
    if not siblings.any():
        return hashes
    keys = shared_hashes(hashes, large.compute(np.subtract, examples, siblings))
    if keys.min() == keys.max():
        raise VarprepError(
            "the chats all share examples, such as one opening exchange, so none can be held out whole. Give that "
            "answer the weight 0, or name a file of other chats with `tokenize --validation-input`."
        )
    return keys


def shared_hashes(hashes: Ints, chats: Ints) -> Ints:
    """One hash for all pieces that are of one chat or equal, directly or through others: the lowest among them."""
    (hash_of, _), (chat_of, chat_sizes) = large.numbered(hashes), large.numbered(chats)
    distinct = large.unique(hashes)
    lowest = large.arange(len(distinct))
    while True:
        in_chat = large.least(large.take(lowest, hash_of), chat_of, len(chat_sizes))
        lower = large.least(large.take(in_chat, chat_of), hash_of, len(distinct))
        for some, part in large.each(lowest, large.copy(lower)):  # so that a long chain of chats needs few rounds
            np.minimum.at(lower, some, part)
        lower = large.take(lower, lower)
        if not large.total(np.not_equal, lower, lowest):
            return large.take(distinct, large.take(lowest, hash_of))
        lowest = lower
