#!/usr/bin/env bash
# The main job, on text that every machine has: Python's own library. Usage: pretrain.sh [OUT]
set -euo pipefail
out=${1:-out}
library=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')

varprep tokenize "$library/*.py" --text-unit file --tokenizer openai-community/gpt2 \
  | varprep pack --seq-len 1024 \
  | varprep repeat-epochs --epochs 3 --batch-size 2 --world-size 8 -o "$out" --overwrite
varprep verify "$out"
