"""The README and the manual: their snippets run, they show real output, and their links lead somewhere."""

import gzip
import json
import re
import shlex
import sys

import pytest

import varprep
from tests import manual
from tests.manual import ROOT
from tests.samples import pairs, texts, tiny_tokenizer, write_jsonl

EVERY_PAGE = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

# These run as written. tests/trainers/test_tutorials.py also runs the blocks that train.
WALKTHROUGHS = ["README.md", *(f"docs/tutorials/{name}.md" for name in ("fine-tuning", "agents", "pretraining"))]

# The datasets that each page takes for granted.
PAGES = {
    "format.md": {"out": "run", "indexed": "indexed"},
    "guides/checking.md": {"run": "run", "examples": "examples", "clean": "other"},
    "guides/columns.md": {},
    "guides/curating.md": {},
    "guides/data.md": {},
    "guides/large-data.md": {},
    "guides/layouts.md": {},
    "guides/lengths.md": {},
    "guides/mixing.md": {"web": "examples", "code": "other"},
    "guides/phases.md": {"web": "examples", "math": "other", "rows": "rows"},
    "guides/python.md": {},
    "guides/recipes.md": {},
    "guides/runs.md": {"packed": "rows", "examples": "examples", "pairs": "pairs"},
    "reference/packing.md": {},
    "reference/records.md": {},
    "reference/tokenizers.md": {},
    "reference/verify.md": {"out": "run"},
}
# These need a trainer, so their snippets run in tests/trainers.
TRAINERS_PAGES = [
    "guides/trainer-errors.md",
    "guides/training.md",
    "reference/exports.md",
    "reference/reader.md",
    "reference/trainers.md",
    "tutorials/images.md",
]
# What can't run as written. tests/scale does the like with a mock of the Hub and a local cluster.
NEEDS_MORE = re.compile("VARPREP_TEST_DATA|^dask |hf://datasets/OWNER|#SBATCH")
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
    varprep.convert(examples, layout="indexed", output=home / "indexed")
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


def test_each_commands_example_runs(shell, tmp_path):
    """They stand in `--help` too. Each begins with the same inputs, under the names that the examples use."""
    inputs, tokenizer = tmp_path / "inputs", tiny_tokenizer()
    inputs.mkdir()
    write_inputs(inputs)
    records = [record | {"score": n % 5, "difficulty": n % 7} for n, record in enumerate(texts(3000, most=200))]
    write_jsonl(inputs / "scored.jsonl", records)
    write_jsonl(inputs / "test.jsonl", [{"question": records[0]["text"]}])
    kept = ["score", "difficulty"]
    examples = varprep.tokenize(inputs / "scored.jsonl", tokenizer=tokenizer, keep=kept, output=inputs / "examples")
    for name, file in {"web": "data/a.jsonl", "code": "data/b.jsonl", "clean": "new.jsonl"}.items():
        varprep.tokenize(inputs / file, tokenizer=tokenizer, output=inputs / name)
    rows = varprep.pack(examples, seq_len=2048, output=inputs / "rows")
    for name in ("run", "out"):
        varprep.repeat_epochs(rows, steps=10, world_size=8, output=inputs / name)
    main = varprep.repeat_epochs(varprep.pack(examples, seq_len=128), steps=200, output=inputs / "main")
    varprep.repeat_epochs(
        varprep.pack(examples, seq_len=128), steps=9, after=f"{main.path}@170", output=inputs / "anneal"
    )
    recipe = {"tokenizer": tokenizer, "inputs": ["new.jsonl"], "stages": [{"pack": {"seq-len": 64}}], "output": "made"}
    (inputs / "recipe.yaml").write_text(json.dumps(recipe))

    for block in manual.blocks("docs/commands.md"):
        outputs = " ".join(re.findall(r"-o (\S+)", block.code))
        code = block.code.replace("openai-community/gpt2", tokenizer)
        status = 1 if code.startswith("varprep diff") else 0  # the two differ
        shell(f"set -eo pipefail; rm -rf copy; cp -r inputs copy; cd copy; rm -rf {outputs}; {code}", status=status)


def test_no_page_has_snippets_that_no_test_runs():
    tested = {"CONTRIBUTING.md", "docs/commands.md", *WALKTHROUGHS, *(f"docs/{p}" for p in [*PAGES, *TRAINERS_PAGES])}
    runnable = {page for page in EVERY_PAGE for block in manual.blocks(page) if not NEEDS_MORE.search(block.code)}
    assert runnable - {"CHANGELOG.md"} == tested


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
