"""Axolotl itself, in its own environment, with the settings on the dataset's card."""

import math

import pytest
import yaml
from datasets import load_from_disk

from tests.samples import EOS
from tests.trainers import instructions, processes, tiny


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("axolotl")


@pytest.fixture(scope="module")
def trained(home, examples, model_folder):
    ours = {"base_model": model_folder, "learning_rate": 1e-4, "optimizer": "adamw_torch", "bf16": False, "fp16": False}
    quiet = {"logging_steps": 1, "save_strategy": "no", "dataset_num_proc": 1, "dataloader_num_workers": 0}
    settings = {
        "chats": instructions.settings(tiny.one_batch("pad", examples / "chats", "axolotl", home / "batch")),
        "docs": instructions.follow("Axolotl", examples, home)[0],
    }
    jobs = {name: ours | quiet | yaml.safe_load(text) for name, text in settings.items()}
    jobs["docs"]["eval_steps"] = 10
    return processes.reports(processes.python_of("axolotl"), "axolotl", jobs, cwd=home)[0]


def test_the_loss_on_rows_is_the_loss_on_their_examples(trained, examples, model_folder):
    assert abs(trained["chats"]["mean_loss"] - tiny.loss_one_by_one(model_folder, examples / "chats")) < tiny.TOLERANCE


def test_the_docs_give_the_printed_settings_and_they_train_in_order_at_one_width(trained, home):
    printed, report = instructions.settings(home / "run", "run"), trained["docs"]
    assert yaml.safe_load(instructions.snippets("Axolotl")[1]) == yaml.safe_load(printed)
    expected = [ids + [EOS] * (128 - len(ids)) for ids in load_from_disk(home / "run")["train"]["input_ids"]]
    assert [row for batch in report["batches"] for row in batch] == expected
    assert report["steps"] == 10
    assert math.isfinite(report["eval_losses"][0])
