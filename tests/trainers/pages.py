"""Runs a page of the docs from top to bottom."""

import re
from pathlib import Path

from tests import samples


def follow_page(name, shell, folder, **names):
    """Run every block in `folder`, which must be the working directory, and give the names that the Python ones set."""
    samples.write_jsonl(folder / "corpus.jsonl", samples.texts(200))
    samples.write_jsonl(folder / "pairs.jsonl", samples.pairs(20))
    page = (Path(__file__).parents[2] / "docs" / name).read_text()
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
        if language == "sh":
            shell("set -eo pipefail\n" + code.replace("openai-community/gpt2", samples.tiny_tokenizer()))
        else:
            exec(code, names)
    return names
