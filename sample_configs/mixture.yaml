# Code, prose and chats in fixed shares of the trained tokens. An input may override any option of `tokenize`.
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

inputs:
  - {name: code, path: ../varprep/**/*.py, text-unit: file, weight: 0.7}
  - {name: prose, path: ../docs/**/*.md, text-unit: paragraph, weight: 0.2}
  - name: chats
    path: data/chats.jsonl
    weight: 0.1
    stages:
      - split: {validation: 8}

stages:
  - mix: {by: trained-tokens}
  - pack: {seq-len: 1024}
  - repeat-epochs: {tokens: 400k, batch-size: 4, world-size: 2}

output: out/mixture
overwrite: true
