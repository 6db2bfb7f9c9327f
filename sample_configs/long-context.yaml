# Long rows, each shared by four GPUs. Those four count as one data-parallel rank.
inputs: ../varprep/**/*.py
text-unit: file
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

stages:
  - pack: {seq-len: 8192, sequence-parallel: 4}
  - repeat-epochs: {steps: 16, world-size: 2, balance-steps: 8}

output: out/long-context
overwrite: true
