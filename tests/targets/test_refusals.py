"""What a trainer would misread is refused, with what works."""

import pytest

import varprep
from tests.samples import EOS, IGNORE, table, tiny_tokenizer, write_jsonl
from varprep.errors import UsageError


@pytest.mark.parametrize(
    ("stage", "kind", "options", "remedy"),
    [
        ("pack", "text", {"target": "axolotl"}, "varprep pad --target axolotl"),
        ("pad", "pairs", {"target": "axolotl"}, "--target hf, trl, llama-factory or torchtune"),
        ("pad", "unpaired", {"target": "torchtune"}, "--target hf, trl or llama-factory"),
        ("pad", "text", {"target": "nanotron"}, "varprep pack --target nanotron"),
        ("pad", "pairs", {"target": "easycontext"}, "--target hf, trl, llama-factory or torchtune"),
        ("pack", "pairs", {"target": "nanotron"}, "--target hf or trl"),
        ("pack", "chats", {"target": "nanotron"}, "--target hf, trl"),
        ("pack", "chats", {"target": "easycontext"}, "--target hf, trl"),
        ("pack", "text", {"target": "easycontext", "strategy": "best"}, "--strategy concat"),
        ("pack", "text", {"target": "easycontext", "seq_len": 36, "sequence_parallel": 4}, "Use 32 or 40"),
        ("pack", "text", {"target": "llama-factory", "seq_len": 30}, "Use 24 or 32"),
        ("pad", "pairs", {"target": "llama-factory", "seq_len": 7}, "Use 8"),
        ("pack", "pairs", {"target": "llama-factory"}, "varprep pad"),
        ("pack", "pairs", {"target": "torchtune"}, "varprep pad"),
        ("pack", "pairs", {"strategy": "concat"}, "best or ordered"),
        ("pack", "pairs", {"align": 32}, "at least 64"),
        ("pack", "pairs", {"loss_weights": "token"}, "Drop --loss-weights"),
        ("pad", "pairs", {"source_ids": True}, "Drop --source-ids"),
        ("pack", "unpaired", {}, "varprep pad"),
        ("pack", "text", {"align": 5}, "Use 30 or 35"),
        ("pack", "text", {"align": 4, "strategy": "concat"}, "Drop --align"),
        ("pack", "text", {"target": "nanotron", "align": 4}, "Drop --align"),
        ("pack", "chats", {"target": "llama-factory", "loss_weights": "example"}, "--target hf or trl"),
        ("pad", "chats", {"target": "axolotl", "source_ids": True}, "--target hf or trl"),
    ],
)
def test_rows_that_the_trainer_would_misread(examples, stage, kind, options, remedy):
    with pytest.raises(UsageError, match=remedy):
        getattr(varprep, stage)(examples[kind], **{"seq_len": 32, **options})


@pytest.mark.parametrize(
    ("kind", "target", "run", "remedy"),
    [
        ("text", "llama-factory", {"buckets": "12"}, "Use 8 or 16"),
        ("text", "axolotl", {"buckets": "16"}, "Drop it"),
        ("pairs", "trl", {"buckets": "16"}, "Drop it"),
        ("unpaired", "trl", {}, "--batch-size 2"),
    ],
)
def test_runs_that_the_trainer_would_misread(examples, kind, target, run, remedy):
    rows = varprep.pad(examples[kind], seq_len=32, target=target)
    with pytest.raises(UsageError, match=remedy):
        varprep.repeat_epochs(rows, epochs=1, **run)


def test_gpus_that_share_a_row_are_one_rank_to_easycontext(examples):
    rows = varprep.pack(examples["text"], seq_len=32, target="easycontext", sequence_parallel=4)
    with pytest.raises(UsageError, match="--world-size 1"):
        varprep.repeat_epochs(rows, epochs=1, world_size=4)


def test_ids_from_a_pipe_are_judged_once_their_labels_are_known(shell, tmp_path):
    ids = [7, 8, 9, 10, EOS]
    write_jsonl(tmp_path / "text.jsonl", [{"input_ids": ids}] * 4)
    write_jsonl(tmp_path / "masked.jsonl", [{"input_ids": ids, "labels": [IGNORE] * 2 + ids[2:]}] * 4)
    rest = f"--tokenizer {tiny_tokenizer()} | varprep pack --seq-len 4 --target nanotron -o"
    shell(f"varprep tokenize text.jsonl {rest} text")
    assert table(tmp_path / "text")["input_ids"].to_pylist() == [ids] * 4
    assert "reads no labels" in shell(f"varprep tokenize masked.jsonl {rest} masked", status=2).stderr
    assert not (tmp_path / "masked").exists()
