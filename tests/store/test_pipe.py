import io

import pyarrow as pa
import pytest

import varprep
from tests.samples import ids_of, texts, tiny_tokenizer, write_jsonl


@pytest.fixture
def stream(shell, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", texts(50))
    write_jsonl(tmp_path / "held.jsonl", texts(2, seed=1))
    shell(f"varprep tokenize in.jsonl --validation-input held.jsonl --tokenizer {tiny_tokenizer()} > stream")
    return (tmp_path / "stream").read_bytes()


def test_a_pipe_is_an_arrow_stream(stream):
    expected = [ids_of(record["text"]) for record in texts(50) + texts(2, seed=1)]
    assert pa.ipc.open_stream(stream).read_all()["input_ids"].to_pylist() == expected


def test_a_pipe_cut_anywhere_fails_and_publishes_nothing(stream, tmp_path):
    source = io.BytesIO(stream)
    reader = pa.ipc.open_stream(source)
    between_batches = [source.tell(), *(source.tell() for _ in reader)][:-1]
    assert len(between_batches) == 3
    for size in [*between_batches, *range(0, len(stream) - 8, 997)]:
        (tmp_path / "cut").write_bytes(stream[:size])
        with pytest.raises(varprep.VarprepError, match="Nothing was written"):
            varprep.pack(tmp_path / "cut", seq_len=64, output=tmp_path / "sub/out")
        assert list((tmp_path / "sub").iterdir()) == []


def test_a_failed_stage_fails_every_later_one_without_pipefail(shell, tmp_path):
    done = shell(
        f"varprep tokenize no.jsonl --tokenizer {tiny_tokenizer()} | varprep sort | varprep sort -o out", status=1
    )
    assert done.stderr.count("error: ") == len(done.stderr.splitlines()) == 3
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "message"), [("cat stream stream", "varprep mix"), ("cat in.jsonl", "varprep tokenize")]
)
def test_what_is_not_one_dataset_is_refused(shell, stream, command, message):
    assert message in shell(f"{command} | varprep sort -o out", status=1).stderr


@pytest.mark.parametrize("later", ["", "| varprep pack --seq-len 64"])
def test_a_closed_reader_ends_the_writer_quietly(shell, tmp_path, later):
    write_jsonl(tmp_path / "in.jsonl", texts(30_000))
    command = f"mkdir tmp; TMPDIR=tmp varprep tokenize in.jsonl -q --tokenizer {tiny_tokenizer()} {later} | head -c 9"
    assert shell(command).stderr == ""
    assert list((tmp_path / "tmp").iterdir()) == []
