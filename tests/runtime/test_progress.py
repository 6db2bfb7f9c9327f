import logging
import re
import time
from types import SimpleNamespace

import pytest

from tests.samples import texts, tiny_tokenizer, write_jsonl
from varprep.runtime import progress
from varprep.runtime.progress import ProgressDisplay


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0.02)
    caplog.set_level(logging.INFO, "varprep")
    return caplog


def next_line(log):
    count, deadline = len(log.messages), time.monotonic() + 10
    while len(log.messages) < count + 2 and time.monotonic() < deadline:  # the first may have been under way
        time.sleep(0.005)
    return log.messages[count + 1]


def test_a_line_names_the_stage_and_its_work_even_while_nothing_advances(log):
    display = ProgressDisplay(quiet=False)
    with display.stage("dedup"):
        assert re.fullmatch(r"dedup: \d+ s so far", next_line(log))
        with display.counting("hashing", 4000, "token") as advance:
            advance(1000)
            assert next_line(log).startswith("dedup: hashing: 25.0% of 4,000 tokens, ")
        with display.counting("reading", None, "B") as advance:
            advance(2_500_000)
            assert re.fullmatch(r"dedup: reading: 2.5 MB, \d+ s so far", next_line(log))
    log.clear()
    time.sleep(0.06)
    assert not log.messages


def test_the_time_left_follows_the_recent_pace(monkeypatch):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    activity, lines = progress._Activity("tokenizing", 1000, "B"), []
    for done in (500, *[1] * 10):  # the first half was in the cache
        now += 30
        activity.advance(done)
        lines.append(activity.status())
    assert lines[0] == "50.0% of 1 kB, about 30 s left"
    assert lines[-1] == "51.0% of 1 kB, about 4 h 5 min left"


def test_short_pieces_of_work_add_up_and_waiting_between_them_does_not(log, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0.5)
    display = ProgressDisplay(quiet=False)
    time.sleep(0.55)
    with display.stage("pack"):
        time.sleep(0.01)
    assert not log.messages
    for _ in range(7):
        with display.stage("pack"):
            time.sleep(0.1)
    assert log.messages


@pytest.mark.parametrize("flag", ["", "--quiet"])
def test_a_slow_command_writes_plain_lines_to_its_log_unless_it_is_quiet(shell, tmp_path, flag):
    write_jsonl(tmp_path / "in.jsonl", texts(3))
    (tmp_path / "slow.py").write_text("import time\ndef same(record):\n    time.sleep(0.05)\n    return record\n")
    hurried = "from varprep.runtime import progress; progress.LOG_INTERVAL = 0.02; import varprep.__main__"
    said = shell(
        f"python -c '{hurried}' tokenize in.jsonl --tokenizer {tiny_tokenizer()} --map slow.py:same -o a {flag}"
    )
    assert bool(re.search(r"^tokenizing: \d+ s so far$", said.stderr, re.MULTILINE)) == (not flag)
    assert "\r" not in said.stderr
