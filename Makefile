PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH ?= .bench

# The tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-scale test-old-engine test-trainers test-least lint bench docs clean

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The product alone, without the developers' tools. It is editable, so that the demo runs the code as it is now.
.venv-demo/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --editable .
	touch $@

demo: .venv-demo/.installed
	PATH="$(abspath .venv-demo/bin):$$PATH" sample_configs/pretrain.sh out/demo
	.venv-demo/bin/varprep stats out/demo

test: setup
	$(BIN)/pytest -q -n auto --dist worksteal --ignore tests/scale

test-scale: setup
	$(BIN)/pytest -q -n auto tests/scale

# The same package on the tokenizers line that transformers installs, with the accelerator.
.venv-old-engine/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-old-engine
	.venv-old-engine/bin/python -m pip install --quiet --editable '.[fast]' 'tokenizers==0.23.*' pytest pytest-xdist hypothesis
	touch $@

test-old-engine: .venv-old-engine/.installed
	.venv-old-engine/bin/pytest -q -n auto tests/encode tests/stages tests/inspection/test_show.py

test-trainers:
	PYTHON="$(PYTHON)" OMP_NUM_THREADS=1 tests/trainers/run -q -n auto --maxprocesses 4 --dist loadfile

test-least:
	PYTHON="$(PYTHON)" tests/least

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BENCH)/peers/.installed: benchmarks/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(BENCH)/peers
	$(BENCH)/peers/bin/python -m pip install --quiet -r benchmarks/requirements.txt --editable '.[fast]'
	touch $@

# make bench SECTIONS="text chats" runs only those.
bench: setup $(BENCH)/peers/.installed
	$(BIN)/python benchmarks/make_corpus.py $(BENCH)/work
	$(BIN)/python benchmarks/run.py $(BENCH)/work $(BENCH)/peers $(SECTIONS)

docs: setup
	$(BIN)/python -m varprep.cli.reference > docs/commands.md

clean:
	rm -rf .venv .venv-* $(BENCH) build dist out sample_configs/out
