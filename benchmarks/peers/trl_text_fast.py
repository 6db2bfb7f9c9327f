"""`trl_text.py` on tokenizers 1.0, which transformers can't load yet: one process tokenizes, and a second packs.

trl_text_fast.py tokenize CORPUS TOKENIZER_DIR OUT    in an environment with tokenizers 1.0
trl_text_fast.py pack OUT                             in one with TRL

The second maps the Arrow file that the first one's `map` wrote. Its imports are not timed: a training script imports
TRL and torch with or without varprep, and one process would import datasets only once.
"""

import os
import sys
import time


def tokenize_corpus(corpus, folder, out):
    from datasets import disable_progress_bars, load_dataset
    from tokenizers import Tokenizer

    disable_progress_bars()
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
    eos = tokenizer.token_to_id("<|endoftext|>")

    def tokenize(batch):
        return {"input_ids": [[*encoding.ids, eos] for encoding in tokenizer.encode_batch(batch["text"])]}

    dataset = load_dataset("json", data_files=corpus, split="train", cache_dir=f"{out}/cache")
    dataset.map(
        tokenize, batched=True, remove_columns=["text"], cache_file_name=f"{out}/ids.arrow", new_fingerprint="a"
    )


def pack(out):
    start = time.perf_counter()
    from datasets import Dataset, disable_progress_bars
    from trl import pack_dataset

    print("untimed", time.perf_counter() - start, flush=True)
    disable_progress_bars()
    packed = pack_dataset(Dataset.from_file(f"{out}/ids.arrow"), 2048, strategy="bfd_split")
    packed.save_to_disk(f"{out}/packed")
    os._exit(0)  # unloading torch is no part of the job either


{"tokenize": tokenize_corpus, "pack": pack}[sys.argv[1]](*sys.argv[2:])
