"""The first records of a file through `datasets.map` and the model's processor, in one process for each core.

datasets_images.py RECORDS PROCESSOR_DIR COUNT

It keeps only the ids, and doesn't pack. The `seconds` that it prints are those spent on records, over the cores.
They leave out imports and starting processes, so that they can be scaled to more records.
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
    started, record = time.perf_counter(), json.loads(row["line"])
    text = processor.apply_chat_template(record["messages"], tokenize=False)
    pictures = [Image.open(path.parent / name) for name in record["images"]]
    ids = processor(text=[text], images=[pictures], return_tensors="np")["input_ids"][0]
    return {"input_ids": ids, "seconds": time.perf_counter() - started}


records = Dataset.from_dict({"line": path.read_text().splitlines()[:count]})
cores = len(os.sched_getaffinity(0))
encoded = records.map(encode, num_proc=cores, new_fingerprint="encoded")
seconds = sum(encoded["seconds"]) / cores
print(json.dumps({"seconds": seconds, "tokens": sum(map(len, encoded["input_ids"]))}))
