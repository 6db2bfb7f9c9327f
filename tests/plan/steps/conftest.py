import numpy as np
import pytest


@pytest.fixture(scope="session")
def gpt2_lengths():
    """The lengths of texts under GPT-2, each with an EOS."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda texts: np.array([len(encoder.encode(text).ids) + 1 for text in texts])
