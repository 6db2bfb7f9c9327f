#!/usr/bin/env bash
# A code model with 2,048 positions, given a prompt and completion of 2,905 tokens. No batch trained, and then:
#   ZeroDivisionError: division by zero
# Cutting on the right would leave some examples no completion, and their loss would be 0 / 0. `truncate-prompt` takes
# the tokens from the prompt first, so every row fits the model and has something to train on.
set -euo pipefail
records=${1:?usage: code-model.sh RECORDS OUT} out=${2:?usage: code-model.sh RECORDS OUT}

varprep tokenize "$records" --tokenizer "${TOKENIZER:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  | varprep pad --seq-len "${SEQ_LEN:-2048}" --overflow truncate-prompt \
  | varprep repeat-epochs --epochs "${EPOCHS:-1}" --batch-size "${BATCH_SIZE:-4}" --world-size "${GPUS:-4}" -o "$out"
