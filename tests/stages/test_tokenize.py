import fcntl
import gzip
import json
import os

import pytest

import varprep
from tests.samples import IGNORE, ids_of, manifest, provenance, shard_bytes, table, texts, tiny_tokenizer, write_jsonl
from varprep.read.blocks import TextBlock
from varprep.stages.tokenize.blocks import MemoryGate


def tokenize(inputs, tmp_path, **options):
    return varprep.tokenize(inputs, tokenizer=tiny_tokenizer(), output=tmp_path / "out", overwrite=True, **options)


@pytest.fixture(scope="module")
def many_blocks(tmp_path_factory):
    """A file of several blocks, with blank lines and a broken record at line 30,001."""
    lines = [json.dumps(record) if number % 7 else "" for number, record in enumerate(texts(40_000), 1)]
    lines[30_000] = '{"text": "w1'
    path = tmp_path_factory.mktemp("blocks") / "in.jsonl"
    path.write_text("\n".join(lines))
    return path, lines


def test_a_bad_record_is_named_by_its_line_in_the_whole_file(many_blocks, tmp_path):
    with pytest.raises(varprep.VarprepError, match=r"in\.jsonl line 30001: .*--on-bad-record skip"):
        tokenize(many_blocks[0], tmp_path, workers=2)
    assert list(tmp_path.iterdir()) == []


def test_skipped_records_are_counted_and_listed_and_the_rest_keep_their_lines(many_blocks, tmp_path):
    path, lines = many_blocks
    out = tokenize(path, tmp_path, on_bad_record="skip", workers=2)
    numbers = provenance(out)["line"].to_pylist()
    assert table(out)["input_ids"].to_pylist() == [ids_of(json.loads(lines[line - 1])["text"]) for line in numbers]
    ledger = manifest(out)["splits"]["train"]["ledger"]
    assert (ledger["records"], ledger["skipped"]) == (sum(map(bool, lines)), {"broken JSON": 1})
    rows = varprep.pack(out, seq_len=64, output=tmp_path / "rows")
    assert json.loads((tmp_path / rows / ".provenance/skipped.jsonl").read_text())["line"] == 30_001


def test_the_bytes_depend_on_neither_workers_nor_compression_of_the_input(many_blocks, tmp_path):
    zipped = tmp_path / "in.jsonl.gz"
    zipped.write_bytes(gzip.compress(many_blocks[0].read_bytes(), 1))
    expected = shard_bytes(tokenize(many_blocks[0], tmp_path, on_bad_record="skip", workers=1))
    assert shard_bytes(tokenize(zipped, tmp_path, on_bad_record="skip", workers=3)) == expected


def test_limit_counts_across_files_and_stops_before_a_later_fault(many_blocks, tmp_path):
    out = tokenize([write_jsonl(tmp_path / "first.jsonl", texts(5)), many_blocks[0]], tmp_path, limit=8)
    assert provenance(out).select(["file", "line"]).to_pydict() == {
        "file": [0] * 5 + [1] * 3,
        "line": [1, 2, 3, 4, 5, 1, 2, 3],
    }


def test_ids_are_taken_as_they_are_and_have_labels_only_if_some_are_untrained(tmp_path):
    plain = write_jsonl(tmp_path / "plain.jsonl", [{"input_ids": [7, 8, 9]}])
    assert table(tokenize(plain, tmp_path)).to_pylist() == [{"input_ids": [7, 8, 9], "length": 3}]
    masked = write_jsonl(tmp_path / "masked.jsonl", [{"input_ids": [7, 8, 9], "labels": [IGNORE, IGNORE, 9]}])
    assert table(tokenize(masked, tmp_path))["labels"].to_pylist() == [[IGNORE, IGNORE, 9]]


def test_empty_text_is_counted_and_an_input_without_records_is_an_error(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": ""}, {"text": "w1"}])
    assert manifest(tokenize(path, tmp_path))["splits"]["train"]["ledger"]["skipped"] == {"empty": 1}
    with pytest.raises(varprep.VarprepError, match=r"none\.jsonl has no records"):
        tokenize([path, write_jsonl(tmp_path / "none.jsonl", [])], tmp_path)
    with pytest.raises(varprep.VarprepError, match="gives no train example"):
        tokenize(write_jsonl(path, [{"text": ""}]), tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        "c4_demo.jsonl",
        "wiki_demo.txt",
        "alpaca_en_demo.json",
        "glaive_toolcall_en_demo.json --ignore tools --on-bad-record skip",
        "v1_sft_demo.jsonl",
        "reason_tool_use_demo_50.jsonl --ignore tools --ignore reasoning --on-bad-record skip",
        "dpo_en_demo.json",
        "kto_en_demo.json",
        r"gsm8k_train.jsonl --prompt-format 'Q: {question}\nA:' --completion-format ' {answer}'",
        "gsm8k_train.jsonl --prompt-column question --completion-column answer --as-chat --system 'Think first.'",
    ],
)
def test_every_public_file_becomes_a_run_that_verifies(shell, data, smollm, arguments):
    rows = "pad" if arguments.startswith(("dpo", "kto")) else "pack"
    shell(
        f"varprep tokenize {data}/{arguments} --tokenizer {smollm} | varprep {rows} --seq-len 2048"
        " | varprep repeat-epochs --epochs 2 --batch-size 2 -o out && varprep verify out"
    )


def test_chats_with_images_are_refused_by_name(shell, data, smollm):
    assert "image" in shell(f"varprep tokenize {data}/mllm_demo.json --tokenizer {smollm} -o out", status=1).stderr


def test_a_block_too_large_for_its_share_of_memory_runs_alone(tmp_path):
    def is_free(mode):
        descriptor = os.open(tmp_path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            os.close(descriptor)
        return True

    gate = MemoryGate(str(tmp_path), share=1000)
    with gate.admit(TextBlock(10, bytes(10), print)):
        assert is_free(fcntl.LOCK_SH)
        assert not is_free(fcntl.LOCK_EX)
    with gate.admit(TextBlock(10, bytes(100), print)):
        assert not is_free(fcntl.LOCK_SH)


@pytest.mark.parametrize(
    ("first", "options", "records", "warns"),
    [
        ("w1 w2", {}, 2, True),
        ("w1 w2", {"csv_columns": "line"}, 3, False),
        ("tweet", {"text_column": "tweet"}, 2, False),
        ("Text", {}, 2, False),
    ],
)
def test_a_first_row_that_may_be_a_record_is_not_lost_in_silence(tmp_path, caplog, first, options, records, warns):
    (tmp_path / "in.csv").write_text(f"{first}\nw3 w4\nw5\n")
    assert len(table(tokenize(tmp_path / "in.csv", tmp_path, **options).path)) == records
    assert ("for the header" in caplog.text) == warns


def test_an_output_inside_the_input_dataset_is_refused(tmp_path):
    examples = varprep.tokenize(texts(5), tokenizer=tiny_tokenizer(), output=tmp_path / "examples")
    with pytest.raises(varprep.VarprepError, match="lies inside the input dataset"):
        varprep.pack(tmp_path / "examples", seq_len=64, output=tmp_path / "examples/rows")
    assert not (tmp_path / "examples/rows").exists() and varprep.verify(examples)["ok"]
