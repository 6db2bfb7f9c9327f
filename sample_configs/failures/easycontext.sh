#!/usr/bin/env bash
# EasyContext with sequence parallelism, at a batch size above 1:
#   ValueError: expected sequence of length 33921 at dim 1 (got 39205)
# Its collator stacks rows without padding them. These rows all hold SEQ_LEN + 1 tokens, and divide among the GPUs.
# The GPUs share each row, so the world size is 1.
set -euo pipefail
records=${1:?usage: easycontext.sh TEXT_RECORDS OUT} out=${2:?usage: easycontext.sh TEXT_RECORDS OUT}

varprep tokenize "$records" --tokenizer "${TOKENIZER:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  | varprep pack --seq-len "${SEQ_LEN:-32768}" --target easycontext --sequence-parallel "${GPUS:-8}" \
  | varprep repeat-epochs --epochs "${EPOCHS:-1}" --batch-size "${BATCH_SIZE:-2}" -o "$out"
