"""SIGKILL at seeded file events. Whenever it falls, the same command again ends with the same bytes."""

import os
import random
import shutil
import signal

import pytest

from tests.scale.trial import Trap, contents, markers, run

KILLED = -signal.SIGKILL
CASES = [
    (command, phase, overwrite, seed)
    for command, phases in {
        "tokenize": ["tokenizing", "writing", "publishing", "cleaning"],
        "pack": ["spilling", "writing", "publishing", "cleaning"],
        "run": ["tokenizing", "spilling", "writing", "publishing", "cleaning"],
    }.items()
    for phase in phases
    for overwrite in (False, True)
    for seed in range(3 if phase == "publishing" else 2)
]


def phases(events):
    """The numbers of the events in each phase of a run."""

    def first(text, start=0):
        return next(number for number, event in enumerate(events, 1) if text in event and number > start)

    tasks, writing, publishing = first(".ids."), first("/new/train/.data-"), first("/new/.tokenizer/")
    cleaning = (
        max(
            number
            for number, event in enumerate(events, 1)
            if event.endswith(("/out", "/old", ".json")) and event.startswith("os.rename")
        )
        + 1
    )
    cached = [number for number, event in enumerate(events, 1) if "/cache/" in event]
    return {
        "tokenizing": range(tasks, cached[-1] + 1 if cached else writing),
        "spilling": range(cached[-1] + 1 if cached else tasks, writing),
        "writing": range(writing, publishing),
        "publishing": range(publishing, cleaning),
        "cleaning": range(cleaning, len(events) + 1),
    }


@pytest.fixture(scope="module")
def replacing(commands, shelf, tmp_path_factory):
    """The events of each command when it replaces a dataset."""
    found = {}
    for name, command in commands.items():
        folder = tmp_path_factory.mktemp("replacing")
        shutil.copytree(shelf / "old", folder / "out")
        found[name] = run(f"{command} -o out --overwrite", folder).events
    return found


def assert_no_part_opens(partial, wholes):
    """A folder that was left behind is refused by both loaders, or else has every shard of one dataset."""
    import datasets

    def shards(folder):
        return {name: data for name, data in contents(folder).items() if name.endswith(".arrow") and name[0] != "."}

    for dataset in (partial / "new", partial / "old"):
        if not shards(dataset) or shards(dataset) in map(shards, wholes):
            continue
        for folder in [partial, dataset, *(split for split in dataset.glob("[tv]*") if shards(split))]:
            with pytest.raises(ValueError, match="save_to_disk"):
                datasets.load_dataset(str(folder), cache_dir=partial.parent / "loaded")
            with pytest.raises((FileNotFoundError, ValueError)):
                datasets.load_from_disk(str(folder))
        assert not (dataset / "varprep.json").exists()


def kill_and_resume(command, nth, overwrite, whom, shelf, clean, tmp_path):
    (undisturbed, expected), out = clean, tmp_path / "out"
    command += " -o out" + " --overwrite" * overwrite
    if overwrite:
        shutil.copytree(shelf / "old", out)

    run(command, tmp_path, Trap("", nth, whom=whom), status=KILLED)
    is_published = contents(out) == contents(expected)
    if not is_published:
        assert contents(out) == contents(shelf / "old") if overwrite else not out.exists()
    assert_no_part_opens(tmp_path / ".out.partial", [expected, shelf / "old"])

    finished = markers(tmp_path)
    is_refused = is_published and not overwrite and not command.startswith("run")
    again = run(command, tmp_path, status=int(is_refused))
    assert not is_refused or "already exists" in again.said
    assert contents(out) == contents(expected)
    assert not (tmp_path / ".out.partial").exists()
    if not is_published:
        assert not finished & again.tasks.keys()
        assert markers(tmp_path) | finished | again.tasks.keys() >= undisturbed.tasks.keys()
        assert again.tasks.keys() <= undisturbed.tasks.keys()


@pytest.mark.parametrize(("name", "phase", "overwrite", "seed"), CASES)
def test_a_killed_run_resumes_and_harms_nothing(
    name, phase, overwrite, seed, commands, shelf, clean, replacing, tmp_path
):
    rng = random.Random(f"{name} {phase} {overwrite} {seed}")
    nth = rng.choice(phases(replacing[name] if overwrite else clean[name][0].events)[phase])
    kill_and_resume(commands[name], nth, overwrite, ["group", "leader"][seed % 2], shelf, clean[name], tmp_path)


@pytest.mark.parametrize("offset", range(-2, 4))
def test_a_kill_at_any_step_of_the_swap_leaves_one_whole_dataset(offset, commands, shelf, clean, replacing, tmp_path):
    nth = phases(replacing["tokenize"])["cleaning"][0] + offset
    kill_and_resume(commands["tokenize"], nth, True, "group", shelf, clean["tokenize"], tmp_path)


def test_the_old_dataset_comes_back_after_a_kill_between_two_renames(commands, shelf, clean, tmp_path):
    """That is how a dataset is replaced where the file system can't swap two folders."""
    command = f"{commands['pack']} -o out"
    run(command, tmp_path, Trap(f"os.rename {tmp_path}/out\n"), status=KILLED)
    shutil.copytree(shelf / "old", tmp_path / ".out.partial/old")
    assert "already exists" in run(command, tmp_path, status=1).said
    assert contents(tmp_path / "out") == contents(shelf / "old")
    assert not run(f"{command} --overwrite", tmp_path).tasks
    assert contents(tmp_path / "out") == contents(clean["pack"][1])


def test_a_dataset_that_was_being_deleted_never_comes_back(commands, shelf, clean, tmp_path):
    shutil.copytree(shelf / "old", tmp_path / "out")
    run(f"{commands['pack']} -o out --overwrite", tmp_path, Trap("/old/train/data-", 2), status=KILLED)
    shutil.rmtree(tmp_path / "out")
    run(f"{commands['pack']} -o out", tmp_path)
    assert contents(tmp_path / "out") == contents(clean["pack"][1])


@pytest.mark.parametrize("scratch", ["", "--temp-dir scratch"])
def test_half_written_files_do_not_pile_up(scratch, commands, tmp_path):
    command, earlier = f"{commands['pack']} -o out {scratch}", set()
    for text in (".ids\n", ".ids\n", ".arrow\n", ".arrow\n"):
        run(command.replace("--workers 2", "--workers 1"), tmp_path, Trap(text, 2), status=KILLED)
        left = set(tmp_path.rglob("*.tmp"))
        assert left
        assert not left & earlier
        earlier |= left
    run(command, tmp_path)
    assert [path.name for path in tmp_path.iterdir() if contents(path)] == ["out"]


def test_half_written_files_leave_the_shared_cache_once_no_run_can_own_them(commands, tmp_path):
    command = f"{commands['run']} -o out"
    run(command, tmp_path, Trap(".ids\n", 2), status=KILLED)
    left = list(tmp_path.glob("cache/*/.*.tmp"))
    assert left
    for path in left:
        os.utime(path, (0, 0))
    run(command, tmp_path)
    assert not list(tmp_path.rglob("*.tmp"))
