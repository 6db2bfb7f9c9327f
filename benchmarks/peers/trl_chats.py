"""Chats as `SFTTrainer` prepares them, with assistant masks and packing, in one process for each core.

trl_chats.py CORPUS TOKENIZER_DIR OUT
"""

import os
import sys
import time


def main(corpus, folder, out):
    from datasets import disable_progress_bars, load_dataset

    start = time.perf_counter()
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    print("untimed", time.perf_counter() - start, flush=True)  # a training script imports these anyway
    disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    trainer = SFTTrainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)),
        SFTConfig(
            out,
            assistant_only_loss=True,
            packing=True,
            max_length=2048,
            dataset_num_proc=len(os.sched_getaffinity(0)),
            use_cpu=True,
            bf16=False,
            report_to="none",
        ),
        train_dataset=load_dataset("json", data_files=corpus, split="train", cache_dir=f"{out}/cache"),
        processing_class=tokenizer,
    )
    print(len(trainer.train_dataset))


main(*sys.argv[1:])
