"""`varprep export`."""

import varprep
from varprep.cli.build import command, dataset_argument
from varprep.options.export import ExportOptions

COMMAND = command(
    "export",
    ExportOptions,
    "varprep tokenize corpus.jsonl --tokenizer openai-community/gpt2 | varprep export --to megatron -o out",
    [dataset_argument()],
    lambda dataset, **given: varprep.export(dataset, **given),
)
