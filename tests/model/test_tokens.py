import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from varprep.model.channels import TRAINED, id_channel
from varprep.model.contents import Split
from varprep.model.ledger import Ledger
from varprep.model.pieces import Pieces
from varprep.model.tokens import ScratchTokens, TokenArrays, Tokens, write_buffer
from varprep.plan.packing import pack_best


@given(seed=st.integers(0, 2**32), longest=st.sampled_from([3, 40, 1500]), count=st.integers(0, 300))
def test_gather_equals_slicing(tmp_path_factory, seed, longest, count):
    random = np.random.default_rng(seed)
    held = [
        TokenArrays.of(random.integers(0, 2**16, 2000).astype("uint16"), random.random(2000) < 0.5) for _ in range(3)
    ]
    held[1] = TokenArrays.of(held[1].ids.astype("int32"), None)
    filed, _ = write_buffer(str(tmp_path_factory.mktemp("tokens")), "last", held[2:], (id_channel(2**16), TRAINED))
    tokens = Tokens([*held[:2], filed], (id_channel(2**16), TRAINED))
    which, lengths = random.integers(0, 3, count), random.integers(1, longest, count)
    places = random.integers(0, 2001 - lengths)
    spans = [(held[w], slice(p, p + n)) for w, p, n in zip(which, places, lengths, strict=True)]
    starts = tokens.bases[which] + places
    for store in (tokens, pickle.loads(pickle.dumps(tokens.covering(starts))), tokens.in_memory(starts, lengths)):
        gathered = store.gather(starts, lengths)
        assert gathered.ids.tolist() == [token for part, span in spans for token in part.ids[span].tolist()]
        masks = [(np.ones(2000, bool) if part.mask is None else part.mask)[span] for part, span in spans]
        assert gathered.mask.tolist() == [bit for mask in masks for bit in mask.tolist()]


def test_plans_and_gathers_reach_beyond_two_to_the_32_tokens(tmp_path):
    length, count, channels = 2**20, 5000, (id_channel(2**16),)
    with open(tmp_path / "sparse.ids", "wb") as file:
        file.truncate(2 * length * count)
        for example in range(count):
            file.seek(2 * length * example)
            file.write(np.uint16(example + 1).tobytes())
    tokens = Tokens([ScratchTokens(str(tmp_path / "sparse"), length * count, channels)], channels)
    pieces = Pieces.of(np.full(count, length), start=np.arange(count) * length, example=np.arange(count))
    rows = pack_best(pieces.length, 2 * length, max_per_row=None, seed=0).rows
    split = Split(pieces, tokens, Ledger()).in_rows(rows, np.full(len(rows), 2 * length, np.int32))
    assert pieces.count().tokens == length * count > 2**32
    batches = list(split.batches(len(rows) - 12, len(rows)))
    assert max(batch.pieces.start.max() for batch in batches) > 2**32
    for batch in batches:
        assert batch.ids[::length].tolist() == (batch.pieces.example + 1).tolist()
