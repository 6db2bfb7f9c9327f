"""Two real ranks, over gloo: each gets the rows that the plan gave it, in order, for the same number of steps."""

import sys

import pytest

import varprep
from tests.samples import manifest, table
from tests.trainers import handing, instructions, processes, tiny
from tests.trainers.test_evaluation import expected_losses, held_out, losses_in  # noqa: F401

# ruff: noqa: F811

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
    rows = varprep.pad(examples / "pairs", seq_len=64, target="trl")
    varprep.repeat_epochs(rows, **layout | {"steps": 2}, output=home / "pairs")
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
EVALUATIONS = {
    f"evaluation by {trainer} of {run} rows in batches of {size}": (
        trainer,
        run,
        {"arguments": {"per_device_eval_batch_size": size}, **options},
    )
    for trainer, run, size, options in [
        ("Trainer", "packed", 1, {}),
        ("Trainer", "packed", 20, {"count_labels": True}),
        ("Trainer", "padded", 3, {"own_loss": True}),
        ("SFT", "padded", 4, {}),
        ("DPO", "padded pairs", 3, {"reference": "llama"}),
        ("DPO", "packed pairs", 2, {"reference": "llama"}),
    ]
}


@pytest.fixture(scope="module")
def ranks(runs, held_out, model_folder):
    """Every job in one launch, since starting a rank takes longer than any of them."""
    jobs = {"prepared": {"prepare": runs / "hf"}}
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
    for name, run in [("SFT", "trl"), ("DPO", "pairs")]:
        jobs[f"multimodal {name}"] = {"trainer": name, "folder": runs / run, "family": "llava", "reference": "llava"}
    del jobs["multimodal SFT"]["reference"]
    for name, (trainer, run, options) in EVALUATIONS.items():
        jobs[name] = {"trainer": trainer, "folder": held_out / run, "model": model_folder, "evaluate": True, **options}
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


@pytest.mark.parametrize("name", EVALUATIONS)
def test_evaluation_counts_each_row_once_though_the_ranks_last_batches_repeat_some(held_out, ranks, model_folder, name):
    run, options = EVALUATIONS[name][1:]
    expected = expected_losses(held_out, run, tiny.load(model_folder))
    for rank in ranks:
        assert losses_in(rank[name]) == pytest.approx(expected, abs=tiny.TOLERANCE)
        if "count_labels" in options:
            assert rank[name]["eval_labels"] == manifest(held_out / run)["splits"]["validation"]["trained_tokens"]


@pytest.mark.parametrize(("name", "steps"), [("SFT", STEPS), ("DPO", 2)])
def test_text_trains_a_multimodal_checkpoint_whose_image_model_gets_no_gradients(ranks, name, steps):
    assert [rank[f"multimodal {name}"]["steps"] for rank in ranks] == [steps] * WORLD


def test_accelerate_leaves_a_loader_its_rows_and_one_that_is_for_other_ranks_is_refused(runs, ranks):
    for rank in range(WORLD):
        report = ranks[rank]["prepared"]
        assert (report["batches"], report["resumed"]) == (planned(runs / "hf", rank), list(range(1, STEPS)))
        assert "made before torch.distributed began" in report["early"]
        assert "this loader is for 1 rank, and accelerate has 2" in report["whole"]


def test_the_reader_deals_rows_as_accelerate_does(runs, ranks):
    for rank in range(WORLD):
        batches = varprep.open(runs / "hf").batches(rank=rank)
        assert [batch["input_ids"].tolist() for batch in batches] == ranks[rank]["loader"]["batches"]


def test_control_without_dispatch_the_ranks_get_unequal_numbers_of_batches(ranks):
    first, second = (len(rank["loader, undispatched"]["batches"]) for rank in ranks)
    assert first != second
