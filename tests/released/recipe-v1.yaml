# A recipe as a user stored it with the first release. It never changes.
tokenizer: tokenizer
inputs:
  - {path: text.jsonl, name: web, weight: 2, stages: [truncate: {max-length: 24}]}
  - {path: [chats.jsonl], weight: 1, train_on: last}
  - {dataset: examples, weight: 1}
stages:
  - mix: {by: examples}
  - split: {validation: 4}
  - pack: {seq-len: 64, target: trl}
  - repeat-epochs: {steps: 5, batch-size: 2, world-size: 2}
output: out
shard-size: 1MB
