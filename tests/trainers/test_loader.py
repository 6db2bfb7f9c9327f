"""`varprep.integrations.torch.loader`, alone and as real ranks that are killed and resumed."""

import itertools
import json
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import varprep
from tests.samples import IGNORE, table
from tests.trainers import processes
from varprep.integrations.torch import collate_flat, loader

STEPS, STEP_ROWS = 6, 8


@pytest.fixture(scope="module")
def run(examples, tmp_path_factory):
    rows, output = varprep.pack(examples / "chats", seq_len=64), tmp_path_factory.mktemp("run") / "run"
    layout = {"batch_size": 2, "world_size": 2, "grad_accum": 2}
    return varprep.repeat_epochs(rows, steps=STEPS, **layout, shard_size=10_000, output=output).path


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def dealt(rows, rank, ranks, size):
    """Micro-batches go round the ranks."""
    return [rows[first : first + size] for first in range(rank * size, len(rows), ranks * size)]


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, (0, 1, 2)),
        ({"rank": 1}, (1, 2, 2)),
        ({"rank": 1, "num_workers": 2, "start_step": 2}, (1, 2, 2)),
        ({"rank": 3, "world_size": 4, "batch_size": 1, "start_step": STEPS}, (3, 4, 1)),
    ],
)
def test_a_rank_gets_its_micro_batches_in_order_on_every_pass(run, options, layout):
    batches = loader(run, **options)
    expected = dealt(table(run)["input_ids"].to_pylist()[options.get("start_step", 0) * STEP_ROWS :], *layout)
    assert isinstance(batches, DataLoader)
    assert (ids(batches), ids(batches), len(batches)) == (expected, expected, len(expected))


@pytest.mark.parametrize("taken", [0, 3, 4, 2 * STEPS])
def test_a_state_resumes_after_the_last_batch_given_whatever_the_workers_read_ahead(run, taken):
    first, second = loader(run, rank=1, num_workers=2), loader(run, rank=0)
    running = iter(first)
    for _ in range(taken):
        next(running)
    second.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == state
    everything = dealt(table(run)["input_ids"].to_pylist(), 0, 2, 2)
    assert (ids(second), ids(second)) == (everything[taken:], everything)


def test_a_look_at_a_resumed_loader_does_not_lose_its_state(run):
    first, second = loader(run), loader(run)
    list(itertools.islice(first.steps(), 4))
    second.load_state_dict(first.state_dict())
    next(iter(second))
    next(second.steps())
    assert [step.number for step in second.steps()] == [4, 5]
    assert [step.number for step in second.steps()] == list(range(STEPS))


def test_rows_that_are_no_run_resume_with_another_batch_size(examples, tmp_path):
    rows = varprep.pad(examples / "text", seq_len=48, output=tmp_path / "rows")
    first, second = loader(rows, batch_size=2), loader(rows, batch_size=3)
    before = ids(batch for _, batch in zip(range(3), first, strict=False))
    second.load_state_dict(first.state_dict())
    assert [row for batch in before + ids(second) for row in batch] == table(rows)["input_ids"].to_pylist()


def test_steps_follow_a_ramp_of_batch_sizes_and_say_what_all_ranks_train(examples, tmp_path):
    rows = varprep.pack(examples / "chats", seq_len=64)
    ramp = [varprep.repeat_epochs(rows, steps=2, batch_size=1, world_size=2, grad_accum=size) for size in (1, 3)]
    run = varprep.join(ramp, allow_repeats=True, output=tmp_path / "run", shard_size=4000)
    stored, bounds = table(run), [0, 2, 4, 10, 16]
    steps = list(loader(run, rank=1, num_workers=2).steps())
    assert [(step.number, len(step.batches)) for step in steps] == [(0, 1), (1, 1), (2, 3), (3, 3)]
    for step, (start, stop) in zip(steps, itertools.pairwise(bounds), strict=True):
        assert ids(step.batches) == dealt(stored["input_ids"].to_pylist()[start:stop], 1, 2, 1)
        labels = torch.tensor(stored["labels"].to_pylist()[start:stop])
        assert step.trained_tokens == (labels != IGNORE).sum()

    first, second = loader(run, rank=1), loader(run, rank=0, world_size=1, batch_size=2)
    list(itertools.islice(first.steps(), 3))
    second.load_state_dict(first.state_dict())
    (last,) = second.steps()
    assert (last.number, len(last.batches), last.trained_tokens) == (3, 3, steps[3].trained_tokens)


def test_without_a_plan_a_step_is_one_micro_batch_a_rank(examples):
    rows = varprep.pad(examples / "chats", seq_len=64)
    for step in loader(rows, batch_size=7).steps():
        (batch,) = step.batches
        assert step.trained_tokens == (batch["labels"] != IGNORE).sum()
    assert step.number == (len(varprep.open(rows)) - 1) // 7


def test_it_takes_another_collator_and_split(run):
    (batch,) = loader(run, split="validation", batch_size=64, collate_fn=collate_flat)
    assert (
        batch["input_ids"].flatten().tolist() == table(run, "validation")["input_ids"].combine_chunks().values.tolist()
    )


def test_what_would_lose_or_repeat_rows_is_refused(run, examples):
    within_a_step = loader(run, rank=0)
    next(iter(within_a_step))
    with pytest.raises(varprep.UsageError, match="after an optimizer step"):
        loader(run, rank=0, world_size=4).load_state_dict(within_a_step.state_dict())
    with pytest.raises(varprep.UsageError, match="trained on other rows"):
        loader(examples / "text").load_state_dict(within_a_step.state_dict())
    with pytest.raises(varprep.UsageError, match="Pass `rank` too"):
        loader(run, world_size=2)
    with pytest.raises(varprep.UsageError, match="does not divide"):
        loader(run, rank=0, world_size=3)


def test_two_ranks_are_killed_and_resume_as_four_with_no_row_lost_or_repeated(run, tmp_path):
    job = {"folder": run, "home": tmp_path, "step_rows": STEP_ROWS}
    status, _, _ = processes.run(sys.executable, "own_loop", {"job": job | {"killed_in": 3}}, ranks=2, cwd=tmp_path)
    assert status != 0
    before = [torch.load(tmp_path / f"checkpoint-{rank}") for rank in range(2)]
    assert before[0]["loader"] == before[1]["loader"]
    after = processes.reports(sys.executable, "own_loop", {"job": job}, ranks=4, cwd=tmp_path)
    rows = table(run)["input_ids"].to_pylist()
    assert [rank["trained"] for rank in before] == [dealt(rows[: 3 * STEP_ROWS], rank, 2, 2) for rank in range(2)]
    assert [rank["job"] for rank in after] == [dealt(rows[3 * STEP_ROWS :], rank, 4, 2) for rank in range(4)]
