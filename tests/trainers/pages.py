"""Runs a page of the docs from top to bottom."""

from tests import samples


def follow_page(name, shell, folder, **names):
    """Run every block in `folder`, which must be the working directory, and give the names that the Python ones set."""
    samples.write_jsonl(folder / "corpus.jsonl", samples.texts(200))
    for language, code in samples.snippets(f"docs/{name}"):
        if language == "sh":
            shell("set -eo pipefail\n" + code.replace("openai-community/gpt2", samples.tiny_tokenizer()))
        else:
            exec(code, names)
    return names
