"""The commands and snippets of the README and the docs run, on small data under the names that they use."""

import gzip
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.samples import pairs, snippets, texts, write_jsonl

ROOT = Path(__file__).parents[1]
GPT2 = "--tokenizer openai-community/gpt2"
EXAMPLES = f"varprep tokenize corpus.jsonl {GPT2} -o examples"
PLAN = "varprep pack --seq-len 2048 | varprep repeat-epochs --epochs 3 --batch-size 2 --world-size 8"
RUN = f"varprep tokenize corpus.jsonl {GPT2} | {PLAN}"

# What each page takes for granted. The trainers' pages run in tests/trainers, and scale.md in tests/scale.
PAGES = {
    "README.md": "true",
    "docs/columns.md": "true",
    "docs/curating.md": "true",
    "docs/format.md": f"{RUN} -o out",
    "docs/inspecting.md": f"{EXAMPLES} && varprep split examples --validation 9 | {PLAN} -o run",
    "docs/lengths.md": "true",
    "docs/packing.md": "true",
    "docs/phases.md": f"{EXAMPLES} && cp -r examples web && varprep pack web --seq-len 2048 -o rows"
    f" && varprep tokenize docs/*.md {GPT2} -o math",
    "docs/python.md": "true",
    "docs/recipes.md": "true",
    "docs/records.md": "true",
    "docs/steps.md": f"{EXAMPLES} && cp -r examples web && cp -r examples code"
    f" && varprep pack examples --seq-len 512 -o packed && varprep tokenize pairs.jsonl {GPT2} -o pairs",
    "docs/tokenizers.md": "cp sample_configs/data/chats.jsonl .",
    "docs/verify.md": f"{RUN} -o out",
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_snippets_run(page, shell, tmp_path):
    for folder in ("sample_configs", "varprep", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("out", "__pycache__"))
    corpus = write_jsonl(tmp_path / "corpus.jsonl", texts(2000, most=400))
    (tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    write_jsonl(tmp_path / "pairs.jsonl", pairs(20))
    write_jsonl(tmp_path / "gsm8k.jsonl", [{"question": "What is 1 + 1?", "answer": "2"}])
    shell(PAGES[page])
    assert snippets(page)
    for language, code in snippets(page):
        if language == "python":
            shell(f"{sys.executable} -c {shlex.quote('import varprep; ' + code)}")
        elif not re.match("make |VARPREP_TEST_DATA", code):
            # Smaller than a real blend, and with outputs that a page names twice.
            code = re.sub(r"-o (run|both)\b", r"\g<0> --overwrite", code.replace("--tokens 2B", "--tokens 2M"))
            shell("set -eo pipefail; jq() { cat; }\n" + code)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda path: path.name
)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor
