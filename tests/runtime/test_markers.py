import shutil

import pytest

from varprep.model import checked
from varprep.runtime.markers import once

VALUE = {"tokens": 1234, "counts": {"b": 1, "a": 2}}


@pytest.fixture
def attempt(tmp_path):
    def attempt(marker="marker.json"):
        folder = str(tmp_path)
        outcome = once(str(tmp_path / marker), folder, lambda: (VALUE, [checked.write(folder, "file", b"content")]))
        assert outcome.value == VALUE
        assert (tmp_path / "file").read_bytes() == b"content"
        return outcome.reused

    return attempt


def test_a_finished_task_is_not_run_again(attempt):
    assert [attempt(), attempt(), attempt("other.json")] == [False, True, False]


@pytest.mark.parametrize("name", ["marker.json", "file"])
def test_a_task_runs_again_if_a_byte_of_its_marker_or_its_file_changes(name, attempt, tmp_path):
    attempt()
    whole = (tmp_path / name).read_bytes()
    for place in range(0, len(whole), 2):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            (tmp_path / name).write_bytes(damaged)
            assert not attempt()


@pytest.mark.parametrize("text", ["null", "7", "[]", '"text"', "{}"])
def test_json_that_is_no_marker_counts_for_nothing(text, attempt, tmp_path):
    (tmp_path / "marker.json").write_text(text)
    assert not attempt()


def test_a_marker_vouches_only_for_the_task_that_it_is_named_for(attempt, tmp_path):
    attempt()
    shutil.copy(tmp_path / "marker.json", tmp_path / "other.json")
    assert not attempt("other.json")
