"""The samples of the five failures run as they are, at full size, on the records that come with them."""

import pytest

from tests.trainers.instructions import SAMPLES

RECORDS = {
    "code-model": "completions",
    "easycontext": "text",
    "llama-factory-dpo": "pairs",
    "nanotron": "text",
    "torchtune": "completions",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in SAMPLES.glob("*.sh")))
def test_a_sample_writes_a_run_and_says_how_to_train_on_it(shell, name):
    shell(f"python '{SAMPLES}/records.py' {RECORDS[name]} > records.jsonl")
    assert "train with:" in shell(f"'{SAMPLES}/{name}.sh' records.jsonl out").stderr
    if name != "nanotron":  # an export, which `verify` does not take
        shell("varprep verify out")
