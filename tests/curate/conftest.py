import itertools
import json
from types import SimpleNamespace

import pytest

import varprep
from tests.samples import provenance, tiny_tokenizer, write_jsonl
from varprep.curate import scan


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """So that small data takes several tasks, of several batches each."""
    monkeypatch.setattr(scan, "TASK_TOKENS", 8000)
    monkeypatch.setattr(scan, "_BATCH_TOKENS", 2000)


@pytest.fixture
def tokenized(tmp_path):
    """Tokenizes records from a file of their own, data-0.jsonl first."""
    numbers = itertools.count()

    def tokenize(records, validation=None, **options):
        path = write_jsonl(tmp_path / f"data-{next(numbers)}.jsonl", records)
        if validation:
            options["validation_input"] = write_jsonl(tmp_path / "valid.jsonl", validation)
        return varprep.tokenize(path, **{"tokenizer": tiny_tokenizer(), "workers": 1, **options})

    return tokenize


@pytest.fixture
def curated(tmp_path):
    """Runs a stage, verifies its result against the inputs, and gives the lines that it kept and rejected."""
    numbers = itertools.count()

    def run(stage, dataset, **options):
        out, rejects = tmp_path / f"out-{next(numbers)}", tmp_path / "rejects.jsonl"
        stage(dataset, output=out, rejects=rejects, **{"workers": 1, **options})
        assert varprep.verify(out, source="all", workers=1)["problems"] == []
        figures = varprep.stats(out)
        return SimpleNamespace(
            path=out,
            lines=provenance(out)["line"].to_pylist(),
            validation=provenance(out, "validation")["line"].to_pylist() if "validation" in figures["splits"] else None,
            rejects=[json.loads(line) for line in rejects.read_text().splitlines()],
            dropped={k: v["examples"] for k, v in figures["splits"]["train"]["ledger"]["dropped"].items()},
        )

    return run
