# A main phase, annealing on more prose, and long rows. Each phase begins with the tokens that were trained least.
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

inputs:
  - {name: code, path: ../varprep/**/*.py, text-unit: file}
  - {name: prose, path: ../docs/**/*.md, text-unit: file}

# For every phase.
world-size: 2
max-passes: 4

phases:
  - {name: main, weights: {code: 9, prose: 1}, seq-len: 1024, steps: 20, batch-size: 4}
  - {name: anneal, weights: {code: 1, prose: 1}, seq-len: 1024, tokens: 40k, batch-size: 4}
  - {name: long-context, weights: {code: 1}, seq-len: 8192, steps: 4, batch-size: 1}

output: out/phases
overwrite: true
