"""What else can stop a run or come between two tries."""

import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from tests.scale.trial import Trap, Trial, contents, markers, run

KILLED = -signal.SIGKILL
AT_THIRD_SHARD = Trap("/new/train/.data-00002")


@pytest.fixture
def old(shelf, tmp_path):
    """The contents of a dataset that is at `out`."""
    return contents(shutil.copytree(shelf / "old", tmp_path / "out"))


def assert_resumes(command, expected, tmp_path):
    finished = markers(tmp_path)
    again = run(command, tmp_path)
    assert finished
    assert not finished & again.tasks.keys()
    assert contents(tmp_path / "out") == contents(expected)
    assert not (tmp_path / ".out.partial").exists()
    return again


@pytest.mark.parametrize(("number", "whom"), [(signal.SIGINT, "group"), (signal.SIGTERM, "leader")])
@pytest.mark.parametrize("place", [Trap(".ids.", 4), AT_THIRD_SHARD, Trap("/new/.README")])
def test_an_interrupted_run_says_so_and_resumes(number, whom, place, commands, clean, old, tmp_path):
    command = f"{commands['tokenize']} -o out --overwrite"
    stopped = run(command, tmp_path, Trap(place.text, place.nth, number, whom), status=128 + number)
    assert stopped.said == "interrupted\n"
    assert contents(tmp_path / "out") == old
    with pytest.raises(ProcessLookupError):
        os.killpg(stopped.process.pid, 0)
    assert_resumes(command, clean["tokenize"][1], tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers are threads")
def test_a_dead_worker_fails_the_run_in_one_line_and_the_work_is_kept(commands, clean, old, tmp_path):
    command = f"{commands['tokenize']} -o out --overwrite"
    before_a_rename = Trap(".ids\n", 4, whom="itself")
    failed = run(command, tmp_path, before_a_rename, status=1)
    assert failed.said.startswith("error: a worker process died")
    assert failed.said.count("\n") == 1
    assert contents(tmp_path / "out") == old
    assert not list(tmp_path.rglob("*.tmp"))
    assert "reused" in assert_resumes(command, clean["tokenize"][1], tmp_path).said


@pytest.mark.parametrize(("name", "limit"), [("tokenize", 10_000), ("tokenize", 50_000), ("pack", 200_000)])
def test_a_write_that_finds_no_room_fails_in_one_line_and_loses_nothing(name, limit, commands, clean, old, tmp_path):
    command = f"{commands[name]} -o out --overwrite"
    failed = run(command, tmp_path, status=1, file_limit=limit)
    assert "Nothing was published. Free some space" in failed.said
    assert failed.said.count("\n") == 1
    assert contents(tmp_path / "out") == old
    assert not list(tmp_path.rglob("*.tmp"))
    finished = markers(tmp_path)
    assert not finished & run(command, tmp_path).tasks.keys()
    assert contents(tmp_path / "out") == contents(clean[name][1])


@pytest.mark.parametrize(("spare", "complaint"), [(120, "No space left"), (500, "needs about")])
def test_a_disk_that_really_fills_up_keeps_the_old_dataset(spare, complaint, commands, shelf, clean, tmp_path):
    private = ["unshare", "--user", "--map-root-user", "--mount", "bash", "-ec"]
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=16m none disk"
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("mounting is not allowed here")
    command = f"{sys.executable} -m varprep {commands['pack']} -o disk/out --overwrite"
    script = f"""
        {mount}
        cp -r {shelf}/old disk/out
        head -c $(( $(df -k --output=avail disk | tail -1) - {spare} ))K /dev/zero > disk/filler
        if {command} 2> said; then exit 9; fi
        cp -r disk/out after-failure
        rm disk/filler
        {command}
        cp -r disk after-resuming
    """
    subprocess.run([*private, script], cwd=tmp_path, check=True)
    (said,) = (tmp_path / "said").read_text().splitlines()
    assert complaint in said
    assert contents(tmp_path / "after-failure") == contents(shelf / "old")
    assert os.listdir(tmp_path / "after-resuming") == ["out"]
    assert contents(tmp_path / "after-resuming/out") == contents(clean["pack"][1])


def test_an_input_that_changed_between_tries_is_read_again_whatever_its_size_and_date(commands, shelf, tmp_path):
    text = shutil.copy2(shelf / "text.jsonl", tmp_path / "text.jsonl")
    command = commands["tokenize"].replace(f"{shelf}/text.jsonl", "text.jsonl")
    run(f"{command} -o out", tmp_path, AT_THIRD_SHARD, status=KILLED)
    text.write_bytes(text.read_bytes().replace(b" w17 ", b" w18 ", 1))
    shutil.copystat(shelf / "text.jsonl", text)
    assert "reused 5 of 6 tokenized blocks" in run(f"{command} -o out", tmp_path).said
    run(f"{command} -o fresh", tmp_path)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
    assert contents(tmp_path / "out/train") != contents(shelf / "examples/train")


def test_an_input_that_changes_while_it_is_read_fails_the_run(commands, shelf, tmp_path):
    text = shutil.copy(shelf / "text.jsonl", tmp_path / "text.jsonl")
    command = commands["tokenize"].replace(f"{shelf}/text.jsonl", "text.jsonl")
    paused = Trial(f"{command} -o out", tmp_path, Trap(".ids.", 1, signal.SIGSTOP)).wait_until_stopped()
    text.write_bytes(text.read_bytes().replace(b" w17 ", b" w18 "))
    assert "changed while it was being read" in paused.go_on().wait(1).said
    assert not (tmp_path / "out").exists()


def test_tries_with_other_options_leave_nothing_in_the_result(commands, clean, tmp_path):
    command = f"{commands['pack']} -o out"
    for options in ("", "--seed 1", "--shard-size 100KB", "--compression zstd"):
        run(f"{command} {options}", tmp_path, AT_THIRD_SHARD, status=KILLED)
    run(command, tmp_path)
    assert contents(tmp_path / "out") == contents(clean["pack"][1])


def test_a_mistyped_try_does_not_cost_the_work_of_the_one_before(commands, clean, tmp_path):
    command = f"{commands['tokenize']} -o out"
    run(command, tmp_path, AT_THIRD_SHARD, status=KILLED)
    run(command.replace("text.jsonl", "txet.jsonl"), tmp_path, status=1)
    assert_resumes(command, clean["tokenize"][1], tmp_path)


def test_a_second_run_aimed_at_one_output_is_refused_and_disturbs_nothing(commands, clean, tmp_path):
    first = Trial(f"{commands['pack']} -o out", tmp_path, Trap(AT_THIRD_SHARD.text, 1, signal.SIGSTOP))
    first.wait_until_stopped()
    (tmp_path / "alias").symlink_to(tmp_path)
    second = run(f"{commands['tokenize']} -o alias/out --overwrite", tmp_path, status=1)
    assert "another varprep run is writing it" in second.said
    first.go_on().wait()
    assert contents(tmp_path / "out") == contents(clean["pack"][1])


def test_of_runs_that_start_together_exactly_one_publishes(commands, clean, tmp_path):
    names = ["pack", "tokenize", "pack", "tokenize"]
    trials = [Trial(f"{commands[name]} -o out", tmp_path) for name in names]
    for trial in trials:
        trial.process.join()
    statuses = [trial.process.exitcode for trial in trials]
    assert sorted(statuses) == [0, 1, 1, 1]
    assert contents(tmp_path / "out") == contents(clean[names[statuses.index(0)]][1])
    assert os.listdir(tmp_path) == ["out"]


def test_a_shard_that_is_deleted_under_a_run_is_missed(commands, tmp_path):
    paused = Trial(f"{commands['pack']} -o out --workers 1", tmp_path, Trap(AT_THIRD_SHARD.text, 1, signal.SIGSTOP))
    paused.wait_until_stopped()
    next(tmp_path.glob(".out.partial/new/train/data-00000-*")).unlink()
    assert "was removed" in paused.go_on().wait(1).said
    assert not (tmp_path / "out").exists()


def flip_a_digit(data, rng):
    place = rng.choice([index for index, byte in enumerate(data[:4000]) if byte in b"0123456789"] or [0])
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("seed", range(3))
def test_damaged_scratch_files_are_made_again(seed, commands, clean, tmp_path):
    command, rng = f"{commands['run']} -o out", random.Random(seed)
    run(command, tmp_path, Trap("/new/.README"), status=KILLED)
    left = sorted(path for path in tmp_path.rglob("*") if path.suffix in (".ids", ".arrow", ".json"))
    for path in rng.sample([path for path in left if path.is_file() and path.stat().st_size], 12):
        data = path.read_bytes()
        path.unlink()
        if damage := rng.choice([None, [data[: len(data) // 2]], [bytes(len(data))], *[[flip_a_digit(data, rng)]] * 3]):
            path.write_bytes(*damage)
    assert 0 < len(run(command, tmp_path).tasks) <= 12
    assert contents(tmp_path / "out") == contents(clean["run"][1])
