#!/usr/bin/env bash
# LLaMA-Factory, streaming DPO in curriculum order on several GPUs:
#   RuntimeError: Sizes of tensors must match except in dimension 0. Expected size 1024 but got size 576
# Rank 0 joins the ranks' batches before it deals them out, so they need one width. A stream also has no epochs.
# These rows have one width, and hold every epoch from easy to hard. Each record needs a `difficulty`.
# If the epochs end inside a step, the first pairs of another fill it, and the summary counts them.
set -euo pipefail
records=${1:?usage: llama-factory-dpo.sh PAIRS OUT} out=${2:?usage: llama-factory-dpo.sh PAIRS OUT}

varprep tokenize "$records" --tokenizer "${TOKENIZER:-HuggingFaceTB/SmolLM2-135M-Instruct}" --keep difficulty \
  | varprep split --validation "${HELD_OUT:-64}" \
  | varprep sort --by difficulty \
  | varprep pad --seq-len "${SEQ_LEN:-1024}" --target llama-factory \
  | varprep repeat-epochs --epochs "${EPOCHS:-3}" \
    --batch-size "${BATCH_SIZE:-2}" --world-size "${GPUS:-8}" --grad-accum "${GRAD_ACCUM:-2}" -o "$out"
