"""Two real ranks, over gloo: each gets the rows that the plan gave it, in order, for the same number of steps."""

import sys

import pytest

import varprep
from tests.samples import manifest, table
from tests.trainers import handing, instructions, processes, tiny

BATCH, WORLD, ACCUMULATION, STEPS = 2, 2, 2, 9
DISPATCH = {"accelerator_config": {"dispatch_batches": True}}


def planned(folder, rank):
    """Micro-batches go round the ranks."""
    rows = table(folder)["input_ids"].to_pylist()
    return [rows[first : first + BATCH] for first in range(rank * BATCH, len(rows), WORLD * BATCH)]


@pytest.fixture(scope="module")
def runs(examples, tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    layout = {"steps": STEPS, "batch_size": BATCH, "world_size": WORLD, "grad_accum": ACCUMULATION}
    for target in ("hf", "trl"):
        rows = varprep.pack(examples / "chats", seq_len=64, target=target)
        varprep.repeat_epochs(rows, **layout, shard_size=20_000, output=home / target)
    rows = varprep.pad(examples / "text", seq_len=48)
    varprep.repeat_epochs(rows, **layout, buckets="16,32", shard_size=10_000, output=home / "buckets")
    return home


JOBS = {
    "loader": ("hf", {}),
    "loader, streaming": ("hf", {"streaming": True, "dispatch": True}),
    "Trainer": ("hf", {}),
    "Trainer, streaming": ("hf", {"streaming": True, "arguments": DISPATCH}),
    "Trainer, streaming, one worker": (
        "hf",
        {"streaming": True, "arguments": DISPATCH | {"dataloader_num_workers": 1}},
    ),
    "Trainer, buckets": ("buckets", {}),
    "Trainer, buckets, streaming": ("buckets", {"streaming": True, "arguments": DISPATCH}),
    "SFTTrainer": ("trl", {}),
}


@pytest.fixture(scope="module")
def ranks(runs, model_folder):
    """Every job in one launch, since starting a rank takes longer than any of them."""
    jobs = {}
    for name, (run, options) in {
        **JOBS,
        "loader, undispatched": ("hf", {"streaming": True, "dispatch": False}),
    }.items():
        if name.startswith("loader"):
            jobs[name] = {"folder": runs / run, "batch_size": BATCH, **options}
        else:
            jobs[name] = {
                "code": instructions.settings(runs / run),
                "model": model_folder,
                "folder": runs / run,
                **options,
            }
    saving = {"save_strategy": "steps", "save_steps": 4, "output_dir": runs / "saved", "learning_rate": 1e-3}
    jobs["one call"] = {"trainer": "Trainer", "folder": runs / "hf", "model": model_folder, "arguments": saving}
    return processes.reports(sys.executable, "two_ranks", jobs, ranks=WORLD, cwd=runs)


@pytest.mark.parametrize("name", JOBS)
def test_each_rank_gets_its_planned_rows_in_order(runs, ranks, name):
    folder = runs / JOBS[name][0]
    assert len(manifest(folder)["splits"]["train"]["shards"]) > WORLD
    for rank in range(WORLD):
        report = ranks[rank][name]
        assert report["batches"] == planned(folder, rank)
        assert len(report["batches"]) == STEPS * ACCUMULATION
        assert name.startswith("loader") or report["steps"] == STEPS


def test_a_checkpoint_of_two_ranks_resumes_on_one_with_the_remaining_rows_and_the_same_losses(
    runs, ranks, model_folder
):
    assert [rank["one call"]["batches"] for rank in ranks] == [planned(runs / "hf", rank) for rank in range(WORLD)]
    trainer = handing.build(
        "Trainer", runs / "hf", tiny.load(model_folder), learning_rate=1e-3, output_dir=runs / "one"
    )
    report = handing.train(trainer, resume_from_checkpoint=str(runs / "saved" / "checkpoint-4"))
    remaining = table(runs / "hf")["input_ids"].to_pylist()[4 * BATCH * WORLD * ACCUMULATION :]
    assert [row for batch in report["batches"] for row in batch] == remaining
    assert report["losses"] == pytest.approx(ranks[0]["one call"]["losses"][4:], abs=tiny.TOLERANCE)


def test_the_reader_deals_rows_as_accelerate_does(runs, ranks):
    for rank in range(WORLD):
        batches = varprep.open(runs / "hf").batches(rank=rank)
        assert [batch["input_ids"].tolist() for batch in batches] == ranks[rank]["loader"]["batches"]


def test_control_without_dispatch_the_ranks_get_unequal_numbers_of_batches(ranks):
    first, second = (len(rank["loader, undispatched"]["batches"]) for rank in ranks)
    assert first != second
