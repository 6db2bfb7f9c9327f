#!/usr/bin/env bash
# One chat a row, and each step only as wide as its rows need. Usage: sorted-buckets.sh [OUT]
set -euo pipefail
out=${1:-out}

varprep tokenize "$(dirname "$0")/data/chats.jsonl" --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct \
  | varprep truncate --max-length 256 --overflow turns \
  | varprep sort --by length \
  | varprep pad --seq-len 256 \
  | varprep repeat-epochs --epochs 2 --batch-size 4 --buckets 64,128,256 -o "$out" --overwrite
varprep verify "$out"
