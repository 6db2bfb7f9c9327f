# Short texts first, then longer ones in wider rows. Every step has as many rows, so `Trainer` can follow it.
inputs: [{name: prose, path: ../docs/**/*.md, text-unit: paragraph}]
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

batch-size: 4
epochs: 1

phases:
  - {name: short, seq-len: 64, stages: [filter: {where: length <= 64}]}
  - {name: medium, seq-len: 256, stages: [filter: {where: length > 64 and length <= 256}]}
  - {name: long, seq-len: 1024, stages: [filter: {where: length > 256}]}

output: out/length-curriculum
overwrite: true
