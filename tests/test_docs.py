"""The README and the manual: their snippets run, they show real output, and their links lead somewhere."""

import gzip
import re
import shlex
import shutil
import sys

import pytest

import varprep
from tests import manual
from tests.manual import ROOT
from tests.samples import pairs, texts, tiny_tokenizer, write_jsonl

EVERY_PAGE = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

# These run as written. tests/trainers/test_tutorials.py also runs the blocks that train.
WALKTHROUGHS = ["README.md", "docs/tutorials/fine-tuning.md", "docs/tutorials/pretraining.md"]

# The datasets that each page takes for granted. The trainers' pages run in tests/trainers, and URLs in tests/scale.
PAGES = {
    "format.md": {"out": "run"},
    "guides/checking.md": {"run": "run", "examples": "examples", "clean": "other"},
    "guides/columns.md": {},
    "guides/curating.md": {},
    "guides/data.md": {},
    "guides/large-data.md": {},
    "guides/layouts.md": {},
    "guides/lengths.md": {},
    "guides/phases.md": {"web": "examples", "math": "other", "rows": "rows"},
    "guides/python.md": {},
    "guides/recipes.md": {},
    "guides/runs.md": {"packed": "rows", "examples": "examples", "web": "examples", "code": "other"},
    "reference/inspecting.md": {"examples": "examples", "run": "run"},
    "reference/packing.md": {},
    "reference/records.md": {},
    "reference/steps.md": {"pairs": "pairs"},
    "reference/tokenizers.md": {},
    "reference/verify.md": {"out": "run"},
}
NEEDS_MORE = re.compile("VARPREP_TEST_DATA|^dask |token_files")  # public data, a cluster, or test_layouts.py
SMALLER = {"--tokens 2B": "--tokens 20k", "--tokens 100k": "--tokens 20k", "-o both": "-o both --overwrite"}


@pytest.mark.parametrize("page", WALKTHROUGHS)
def test_a_walkthrough_prints_what_it_shows(page, shell, tmp_path):
    manual.copy_samples(tmp_path)
    blocks = [block for block in manual.blocks(page) if not block.trains]
    assert any(block.shown is not None for block in blocks)
    for block in blocks:
        if block.file:
            (tmp_path / block.file).write_text(block.code)
        else:
            block.check(shell("set -eo pipefail; exec 2>&1\n" + block.code).stdout)


def test_the_worked_examples_for_contributors_work(shell, tmp_path):
    manual.copy_samples(tmp_path)
    shutil.copytree(ROOT / "varprep", tmp_path / "varprep")
    for block in manual.blocks("CONTRIBUTING.md"):
        first, _, rest = block.code.partition("\n")
        path = tmp_path / first.split()[-1]
        if block.language == "python":
            with path.open("a") as file:
                file.write(rest)
        elif block.language == "diff":
            old, new = ("\n".join(line[1:] for line in rest.splitlines() if line[0] != other) for other in "+-")
            assert path.read_text().count(old) == 1, old
            path.write_text(path.read_text().replace(old, new))
        else:
            block.check(shell(f"set -eo pipefail; exec 2>&1; export PYTHONPATH='{tmp_path}'\n{block.code}").stdout)
    shell(f"PYTHONPATH='{tmp_path}' varprep verify shuffled")


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """Built once, with the tiny tokenizer. The steps of a run have as many rows as the pages say."""
    home = tmp_path_factory.mktemp("datasets")

    def tokenize(name, records):
        path = write_jsonl(home / f"{name}.jsonl", records)
        return varprep.tokenize(path, tokenizer=tiny_tokenizer(), output=home / name)

    examples = tokenize("examples", texts(1000, most=100))
    tokenize("other", texts(100, most=100, seed=1))
    tokenize("pairs", pairs(20))
    varprep.pack(examples, seq_len=128, output=home / "rows")
    rows = varprep.pack(varprep.split(examples, validation=9), seq_len=2048)
    varprep.repeat_epochs(rows, epochs=4, batch_size=2, world_size=8, output=home / "run")
    return home


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_snippets_run(page, datasets, smollm, shell, tmp_path):
    write_inputs(tmp_path)
    for name, dataset in PAGES[page].items():
        shell(f"cp -r '{datasets / dataset}' {name}")
    replacements = {**SMALLER, "openai-community/gpt2": tiny_tokenizer(), "HuggingFaceTB/SmolLM2-135M-Instruct": smollm}
    blocks = [block for block in manual.blocks(f"docs/{page}") if not NEEDS_MORE.search(block.code)]
    assert blocks
    python = []
    for block in blocks:
        code = block.code
        for old, new in replacements.items():
            code = code.replace(old, str(new))
        if block.file:
            (tmp_path / block.file).write_text(code)
        elif block.language == "python":
            python.append(code)
        elif block.language == "sh":
            shell("set -eo pipefail; jq() { cat; }\n" + code)
    if python:  # in one process, since importing `datasets` is slow
        program = "\n".join(["import varprep", *python])
        shell(f"{sys.executable} -c {shlex.quote(program)}")


def write_inputs(folder):
    """Small files, under the names that the pages and the sample recipes use."""
    manual.copy_samples(folder)
    for name in ("varprep", "docs"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "data").mkdir()
    corpus = write_jsonl(folder / "corpus.jsonl", texts(300, most=200))
    (folder / "corpus.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    for seed, name in enumerate(["data/a", "data/b", "new"]):
        write_jsonl(folder / f"{name}.jsonl", texts(200, most=200, seed=seed))
    write_jsonl(folder / "gsm8k.jsonl", [{"question": "What is 1 + 1?", "answer": "2"}])
    (folder / "chats.jsonl").symlink_to(ROOT / "sample_configs/data/chats.jsonl")


@pytest.mark.parametrize("name", EVERY_PAGE)
def test_links_lead_somewhere(name):
    page = ROOT / name
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor


def test_the_index_lists_every_page():
    listed = {f"docs/{link}" for link in re.findall(r"\]\((.*?)\)", (ROOT / "docs/README.md").read_text())}
    assert listed == {name for name in EVERY_PAGE if name.startswith("docs/")} - {"docs/README.md"}
