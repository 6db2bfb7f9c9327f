"""The examples that `--train-on each` made of one chat, which a split must not part."""

import numpy as np

from varprep.base.arrays import Ints
from varprep.errors import VarprepError


def split_keys(hashes: Ints, examples: Ints, siblings: Ints) -> Ints:
    """What `hold_out` groups the pieces by, in place of their hashes."""
    if not siblings.any():
        return hashes
    keys = shared_hashes(hashes, examples - siblings)
    if (keys == keys[0]).all():
        raise VarprepError(
            "the chats all share examples, such as one opening exchange, so none can be held out whole. Give that "
            "answer the weight 0, or name a file of other chats with `tokenize --validation-input`."
        )
    return keys


def shared_hashes(hashes: Ints, chats: Ints) -> Ints:
    """One hash for all pieces that are of one chat or equal, directly or through others: the lowest among them."""
    distinct, hash_of = np.unique(hashes, return_inverse=True)
    chat_of = np.unique(chats, return_inverse=True)[1]
    lowest = np.arange(len(distinct))
    while True:
        in_chat = np.full(chat_of.max() + 1, len(distinct))
        np.minimum.at(in_chat, chat_of, lowest[hash_of])
        lower = lowest.copy()
        np.minimum.at(lower, hash_of, in_chat[chat_of])
        np.minimum.at(lower, lowest, lower.copy())  # so that a long chain of chats needs few rounds
        if np.array_equal(lower := lower[lower], lowest):
            shared: Ints = distinct[lowest[hash_of]]
            return shared
        lowest = lower
