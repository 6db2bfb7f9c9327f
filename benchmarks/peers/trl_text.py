"""Text with `datasets.map` and TRL's packer, keeping every token. The batched tokenizer uses all cores.

trl_text.py CORPUS TOKENIZER_DIR OUT
"""

import sys
import time


def main(corpus, folder, out):
    from datasets import disable_progress_bars, load_dataset

    start = time.perf_counter()
    from transformers import AutoTokenizer
    from trl import pack_dataset

    print("untimed", time.perf_counter() - start, flush=True)  # a training script imports these anyway
    disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def tokenize(batch):
        ids = tokenizer(batch["text"], return_attention_mask=False, verbose=False)["input_ids"]
        return {"input_ids": [[*example, tokenizer.eos_token_id] for example in ids]}

    dataset = load_dataset("json", data_files=corpus, split="train", cache_dir=f"{out}/cache")
    packed = pack_dataset(dataset.map(tokenize, batched=True, remove_columns=["text"]), 2048, strategy="bfd_split")
    packed.save_to_disk(f"{out}/packed")
    print(len(packed))


main(*sys.argv[1:])
