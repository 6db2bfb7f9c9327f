#!/usr/bin/env bash
# nanotron, asked for more steps than one epoch holds:
#   AssertionError: Dataset is too small for steps (410865664 < 1310588928)
# This export holds as many epochs as STEPS takes, and exactly the windows of SEQ_LEN + 1 tokens that nanotron asks for.
set -euo pipefail
records=${1:?usage: nanotron.sh TEXT_RECORDS OUT} out=${2:?usage: nanotron.sh TEXT_RECORDS OUT}

varprep tokenize "$records" --tokenizer "${TOKENIZER:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  | varprep pack --seq-len "${SEQ_LEN:-2048}" --target nanotron \
  | varprep repeat-epochs --steps "${STEPS:-200}" \
    --batch-size "${BATCH_SIZE:-4}" --world-size "${GPUS:-8}" --grad-accum "${GRAD_ACCUM:-1}" \
  | varprep export --to nanotron -o "$out"
