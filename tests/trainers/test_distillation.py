"""The distillation sample: its loss on packed rows is that of a live teacher on the examples one by one."""

import runpy
from pathlib import Path

import pytest
import torch

import varprep
from tests import samples
from tests.trainers import tiny
from varprep.integrations.torch import collate

SAMPLE = Path(__file__).parents[2] / "sample_configs" / "distill.py"
TOP_K = 4


@pytest.fixture(scope="module")
def teacher_folder(model_folder, tmp_path_factory):
    folder, teacher = tmp_path_factory.mktemp("teacher"), tiny.load(model_folder)
    torch.manual_seed(1)
    for parameter in teacher.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    teacher.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def loss_one_by_one(teacher, student, examples):
    losses = []
    for example in samples.table(examples).to_pylist():
        ids = torch.tensor([example["input_ids"]])
        wanted, predicted = (model(ids).logits[0].double().softmax(-1) for model in (teacher, student))
        for place, label in enumerate(example.get("labels", example["input_ids"])[1:]):
            if label != samples.IGNORE:
                chances, top = wanted[place].topk(TOP_K)
                chances /= chances.sum()
                losses.append((chances * (chances / predicted[place, top]).log()).sum().item())
    return sum(losses) / len(losses)


@pytest.mark.parametrize("make", [samples.chats, samples.texts])
@torch.no_grad()
def test_the_loss_on_packed_rows_is_the_loss_one_by_one(model_folder, teacher_folder, tmp_path, make):
    sample, records = runpy.run_path(SAMPLE), samples.write_jsonl(tmp_path / "in.jsonl", make(20))
    run = sample["prepare"](records, teacher_folder, tmp_path / "run", seq_len=128, top_k=TOP_K, batch_size=1)
    student, batch = tiny.load(model_folder), collate(varprep.open(run.path)[:])
    examples = varprep.tokenize(records, tokenizer=teacher_folder, output=tmp_path / "examples")
    expected = loss_one_by_one(tiny.load(teacher_folder), student, examples)
    assert len(batch["input_ids"]) < 10

    def miss(**changes):
        return abs(sample["distillation_loss"](student, batch | changes).item() - expected)

    assert miss() < tiny.TOLERANCE
    assert miss(position_ids=None) > tiny.LEAK
    assert miss(**{name: batch[name].roll(-1, 1) for name in ("teacher_ids", "teacher_logprobs")}) > tiny.LEAK


def test_the_sample_runs(model_folder, teacher_folder, shell, tmp_path):
    samples.write_jsonl(tmp_path / "in.jsonl", samples.chats(20))
    done = shell(f"python '{SAMPLE}' in.jsonl out --teacher '{teacher_folder}' --student '{model_folder}'")
    assert done.stdout.count("loss") == varprep.stats(tmp_path / "out")["steps"] > 1
