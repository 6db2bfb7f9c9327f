import os
import sys
import traceback

import pytest

import varprep
from tests.scale.trial import contents
from varprep.base import files


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://name:hunter2/x+y@bucket/key", "s3://bucket/key"),
        ("https://hunter2@host/data.jsonl", "https://host/data.jsonl"),
        ("https://host/data.jsonl?Expires=1&Signature=hunter2", "https://host/data.jsonl"),
    ],
)
def test_a_credential_in_a_url_is_in_no_message_and_no_traceback(url, shown):
    assert files.redact(url) == shown
    with pytest.raises(files.StoreError) as failure, files.remote_errors(url):
        raise ValueError(f"bad name {url.partition('://')[2]!r}")
    assert shown in str(failure.value)
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("url", ["hf://datasets/owner/name@v1/data.jsonl", "s3://bucket/a@b/part-?.jsonl"])
def test_a_url_without_credentials_is_shown_as_it_is(url):
    assert files.redact(url) == url


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_file_appears_whole_or_not_at_all(scheme, tmp_path):
    folder = f"{scheme}{tmp_path}/folder"
    files.write(f"{folder}/file", b"old")
    with pytest.raises(KeyboardInterrupt), files.atomic_writer(f"{folder}/file") as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert files.read(f"{folder}/file") == b"old"
    assert files.list_files(folder) == ["file"]


def test_a_sweep_spares_other_files_and_those_that_are_still_being_written(tmp_path):
    for name in (".dead.0123abcd.tmp", "notes.tmp", ".notes.tmp"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    with files.atomic_writer(str(tmp_path / "live")):
        files.sweep(str(tmp_path), older_than=600)
    assert sorted(os.listdir(tmp_path)) == [".notes.tmp", "live", "notes.tmp"]


def test_any_other_file_system_of_fsspec_takes_an_output_too(shelf, tmp_path):
    for output in (tmp_path / "path", f"file://{tmp_path}/url"):
        varprep.pack(shelf / "examples", seq_len=128, output=output, temp_dir=tmp_path / "scratch", quiet=True)
    assert contents(tmp_path / "url") == contents(tmp_path / "path")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"output": "http://127.0.0.1/out"}, "a web address can't be written"),
        ({"output": "memory://runs[12]/out"}, "can't hold"),
        ({"output": "memory://out", "overwrite": True}, "--overwrite can't replace"),
        ({"temp_dir": "hf://datasets/owner/name"}, "a commit of every scratch file"),
        ({"output": "hf://datasets/owner/name", "scheduler": "127.0.0.1:1"}, "Pass --temp-dir"),
        ({"scheduler": "127.0.0.1:1"}, "storage that the workers share"),
    ],
)
def test_a_place_that_cannot_work_is_refused_before_anything_is_reached(options, complaint, shelf):
    with pytest.raises(varprep.UsageError, match=complaint):
        varprep.pack(shelf / "examples", seq_len=128, **options)


def test_a_cluster_without_dask_names_the_extra(shelf, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(varprep.VarprepError, match=r"\[dask\] extra"):
        varprep.pack(shelf / "examples", seq_len=128, output=tmp_path / "out", scheduler="127.0.0.1:1")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_url_without_its_package_names_the_extra(scheme, extra, monkeypatch):
    def missing(url, **settings):
        raise ImportError(url)

    monkeypatch.setattr("fsspec.core.url_to_fs", missing)
    with pytest.raises(varprep.VarprepError, match=rf"\[{extra}\] extra"):
        files.read(f"{scheme}://bucket/key")
