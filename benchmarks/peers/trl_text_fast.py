"""`trl_text.py` on tokenizers 1.0, which transformers can't load yet: one process tokenizes, and a second packs.

trl_text_fast.py tokenize CORPUS TOKENIZER_DIR OUT    in an environment with tokenizers 1.0
trl_text_fast.py pack OUT                             in one with TRL

The second maps the Arrow file that the first one's `map` wrote, so being two costs only the second import of datasets.
"""

import sys

from datasets import Dataset, disable_progress_bars, load_dataset

disable_progress_bars()
out = sys.argv[-1]
if sys.argv[1] == "tokenize":
    from tokenizers import Tokenizer

    corpus, folder = sys.argv[2:4]
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json").compile()
    eos = tokenizer.token_to_id("<|endoftext|>")

    def tokenize(batch):
        return {"input_ids": [[*encoding.ids, eos] for encoding in tokenizer.encode_batch(batch["text"])]}

    dataset = load_dataset("json", data_files=corpus, split="train", cache_dir=f"{out}/cache")
    dataset.map(
        tokenize, batched=True, remove_columns=["text"], cache_file_name=f"{out}/ids.arrow", new_fingerprint="a"
    )
else:
    from trl import pack_dataset

    packed = pack_dataset(Dataset.from_file(f"{out}/ids.arrow"), 2048, strategy="bfd_split")
    packed.save_to_disk(f"{out}/packed")
    print(len(packed))
