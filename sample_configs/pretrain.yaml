# Pretraining: documents, packed whole wherever they fit, for three epochs.
inputs: ../varprep/**/*.py
text-unit: file
tokenizer: openai-community/gpt2

stages:
  - split: {validation: 0.02}
  - pack: {seq-len: 1024}
  - repeat-epochs: {epochs: 3, batch-size: 2, world-size: 8}

output: out/pretrain
overwrite: true
