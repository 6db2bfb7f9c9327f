import pytest

import varprep
from tests import samples

RECORDS = {"text": samples.texts, "chats": samples.chats, "pairs": samples.pairs, "unpaired": samples.unpaired}


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    """For each kind of data, a folder of examples with a validation split. All fit in 64 tokens."""
    home, folders = tmp_path_factory.mktemp("examples"), {}
    for kind, make in RECORDS.items():
        path = samples.write_jsonl(home / f"{kind}.jsonl", make(70))
        tokenized = varprep.tokenize(path, tokenizer=samples.tiny_tokenizer())
        folders[kind] = varprep.split(tokenized, validation=6, output=home / kind).path
    return folders
