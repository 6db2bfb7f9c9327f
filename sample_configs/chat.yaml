# Chat fine-tuning with the model's own template. Only the answers and their stop tokens are trained.
inputs: data/chats.jsonl
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
system: You add numbers, one step at a time.

stages:
  - split: {validation: 8}
  - pack: {seq-len: 512, overflow: turns, target: trl}
  - repeat-epochs: {epochs: 2, batch-size: 2, grad-accum: 2}

output: out/chat
overwrite: true
