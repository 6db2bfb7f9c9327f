"""The first records of a file through `datasets.map` and the model's processor, in one process for each core.

datasets_images.py RECORDS PROCESSOR_DIR COUNT

It keeps only the ids, and doesn't pack. The `seconds` that it prints leave out imports and loading.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # the cores are taken by processes

import transformers
from datasets import Dataset, disable_progress_bars
from PIL import Image

path, folder, count = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
disable_progress_bars()


class QwenWithoutVideo(transformers.Qwen2_5_VLProcessor):
    """The part for video needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]


processor = (QwenWithoutVideo if "Qwen" in folder.name else transformers.AutoProcessor).from_pretrained(folder)


def encode(row):
    record = json.loads(row["line"])
    text = processor.apply_chat_template(record["messages"], tokenize=False)
    pictures = [Image.open(path.parent / name) for name in record["images"]]
    return {"input_ids": processor(text=[text], images=[pictures], return_tensors="np")["input_ids"][0]}


records = Dataset.from_dict({"line": path.read_text().splitlines()[:count]})
started = time.perf_counter()
encoded = records.map(encode, num_proc=len(os.sched_getaffinity(0)), new_fingerprint="encoded")
seconds = time.perf_counter() - started
print(json.dumps({"seconds": seconds, "tokens": sum(map(len, encoded["input_ids"]))}))
