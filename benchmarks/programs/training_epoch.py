"""The programs of shared_training.py, for the peers' environment.

training_epoch.py tokenizer MODEL RECORDS OUTPUT   trains a tokenizer like the model's, of 4,096 tokens, on the records
training_epoch.py train RUN cpu|cuda               trains a random Qwen3 on the run, and prints the time as JSON
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import varprep
from varprep.integrations.transformers import trainer_inputs

SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
MODELS = {"cpu": (2, 64, 192, 2, 2, 32), "cuda": (28, 1024, 3072, 16, 8, 128)}
"""On a GPU, the layers of Qwen3-0.6B."""


def tokenizer(model, records, output):
    texts = []
    for record in json.loads(Path(records).read_text()):
        texts += [record["tools"], *(turn["value"] for turn in record["conversations"])]
    transformers.AutoTokenizer.from_pretrained(model).train_new_from_iterator(texts, 4096).save_pretrained(output)


def train(run, device):
    is_gpu = device == "cuda"
    vocabulary = json.loads(Path(run, "varprep.json").read_text())["tokenizer"]["vocab_size"]
    config = transformers.Qwen3Config(vocab_size=vocabulary, **dict(zip(SIZES, MODELS[device], strict=True)))

    def trainer(rows, output):
        transformers.set_seed(0)
        attention = "flex_attention" if is_gpu else "sdpa"
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device)
        settings = {"use_cpu": not is_gpu, "bf16": is_gpu, "gradient_checkpointing": is_gpu, "save_strategy": "no"}
        args = transformers.TrainingArguments(output, disable_tqdm=True, **settings)
        return transformers.Trainer(**trainer_inputs(rows, model, args))

    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(sys.stderr):
        if is_gpu:  # a first epoch compiles the kernels
            trainer(run, output).train()
        timed = trainer(run, output)
        start = time.perf_counter()
        timed.train()
        if is_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "steps": varprep.open(run).steps}))


if __name__ == "__main__":
    {"tokenizer": tokenizer, "train": train}[sys.argv[1]](*sys.argv[2:])
