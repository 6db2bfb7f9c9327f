"""These tests need torch and the trainers. `tests/trainers/run` installs them."""

import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent.resolve()

# Several trainers report their use over the network unless told not to.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", AXOLOTL_DO_NOT_TRACK="1", DO_NOT_TRACK="1")


def pytest_ignore_collect(config):
    """A plain `pytest` leaves this folder out. Where it is asked for, a missing trainer is an error."""
    asked = (Path(config.invocation_params.dir, argument.split("::")[0]).resolve() for argument in config.args)
    return None if any(path.is_relative_to(HERE) for path in asked) else True


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny random Llama, with the tiny tokenizer."""
    from tests.trainers import tiny

    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    """A folder that holds `text`, `chats`, `pairs` and `feedback`: examples with a validation split."""
    import varprep
    from tests import samples

    home = tmp_path_factory.mktemp("examples")
    kinds = {"text": samples.texts, "chats": samples.chats, "pairs": samples.pairs, "feedback": samples.unpaired}
    for name, make in kinds.items():
        records = samples.write_jsonl(home / f"{name}.jsonl", make(44))
        varprep.split(varprep.tokenize(records, tokenizer=samples.tiny_tokenizer()), validation=4, output=home / name)
    return home
