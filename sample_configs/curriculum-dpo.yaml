# Preference pairs from easy to hard, in that order in every epoch, for LLaMA-Factory's DPO.
inputs: data/pairs.jsonl
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
as-chat: true
keep: difficulty

stages:
  - split: {validation: 8}
  - sort: {by: difficulty}
  - pad: {seq-len: 256, target: llama-factory}
  - repeat-epochs: {epochs: 3, batch-size: 2, world-size: 2, grad-accum: 2}

output: out/curriculum-dpo
overwrite: true
