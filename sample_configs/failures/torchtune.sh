#!/usr/bin/env bash
# torchtune's distillation on packed rows, at a batch size above 1:
#   RuntimeError: stack expects each tensor to be equal size, but got [8] at entry 0 and [14] at entry 1
# Its `seq_lens` has an entry for each example in a row. Here it is padded with zeros to one width.
set -euo pipefail
records=${1:?usage: torchtune.sh RECORDS OUT} out=${2:?usage: torchtune.sh RECORDS OUT}

varprep tokenize "$records" --tokenizer "${TOKENIZER:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  | varprep pack --seq-len "${SEQ_LEN:-2048}" --target torchtune \
  | varprep repeat-epochs --epochs "${EPOCHS:-1}" --batch-size "${BATCH_SIZE:-4}" -o "$out"
