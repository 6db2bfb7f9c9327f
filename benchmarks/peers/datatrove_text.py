"""Text with datatrove, which only tokenizes. One file is one task, whose tokenizer uses all cores.

datatrove_text.py CORPUS TOKENIZER_DIR OUT
"""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, folder, out = sys.argv[1:]
    steps = [
        JsonlReader(str(Path(corpus).parent), glob_pattern=Path(corpus).name, recursive=False),
        DocumentTokenizer(
            f"{out}/tokens",
            tokenizer_name_or_path=f"{folder}/tokenizer.json",
            eos_token="<|endoftext|>",
            shuffle_documents=False,
        ),
    ]
    LocalPipelineExecutor(steps, tasks=1, logging_dir=f"{out}/logs").run()
