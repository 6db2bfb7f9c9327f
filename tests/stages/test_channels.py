"""Weights and token columns stay with their tokens through every stage."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests import samples
from tests.samples import (
    IGNORE,
    SCORED_COLUMNS,
    manifest,
    provenance,
    scored,
    shard_bytes,
    table,
    tiny_tokenizer,
    write_jsonl,
)


def tokenized(folder, records, name="in.jsonl", **options):
    return varprep.tokenize(write_jsonl(folder / name, records), tokenizer=tiny_tokenizer(), **options)


def chat(*weights):
    turns = [
        ({"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2 w3", "weight": w}) for w in weights
    ]
    return {"messages": [message for turn in turns for message in turn]}


@given(
    seed=st.integers(0, 9),
    overflow=st.sampled_from(["truncate", "truncate-left", None]),
    rule=st.sampled_from([None, "example"]),
    shape=st.sampled_from([("pad", {}), ("pack", {"align": 4}), ("pack", {"target": "trl"})]),
    stored=st.booleans(),
)
def test_values_follow_their_tokens(tmp_path_factory, seed, overflow, rule, shape, stored):
    home = tmp_path_factory.mktemp("channels")
    text = tokenized(home, scored(12, seed), "text.jsonl", **SCORED_COLUMNS)
    chats = tokenized(home, scored(12, seed + 10, masked=True), "chats.jsonl", **SCORED_COLUMNS)
    text = text.save(home / "text") if stored else text
    held = varprep.split(varprep.mix([text, varprep.truncate(chats, max_length=30)], weights="2,1"), validation=2)
    held = held.save(home / "held") if stored else held
    rows = getattr(varprep, shape[0])(
        held, seq_len=16, overflow=overflow, loss_weights=rule, source_ids=True, **shape[1]
    )
    out = varprep.repeat_epochs(rows.save(home / "rows") if stored else rows, epochs=2, output=home / "run")
    if stored:
        assert shard_bytes(out.path) == shard_bytes(varprep.repeat_epochs(rows, epochs=2, output=home / "direct").path)
    cells = {name: np.array(values) for name, values in table(out).to_pydict().items() if name != "seq_lengths"}
    ids, real, trained = cells["input_ids"], cells["source_ids"] >= 0, cells["labels"] != IGNORE
    assert np.array_equal(cells["score"], -ids / 4 * real)
    assert np.array_equal(cells["top"], np.stack([ids * real, (ids + 1) * real], axis=-1))
    expected = np.vectorize(samples.scored_weight, otypes=[float])(ids) * trained
    if rule:
        pieces, totals = provenance(out).to_pylist(), {}
        keys = [(p["source"], p["example"], p["copy"]) for p in pieces]
        for key, piece in zip(keys, pieces, strict=True):
            totals[key] = totals.get(key, 0) + piece["trained"]
        expected[real] /= np.repeat([totals[(*key[:2], 0)] for key in keys], [p["length"] for p in pieces])
    assert cells["loss_weights"] == pytest.approx(expected)
    assert varprep.verify(out, source="all", workers=1)["problems"] == []


def test_a_token_weighs_its_message_times_its_example(tmp_path):
    records = [chat(0.5, 0, 2) | {"w": 3}, chat(1) | {"w": 0}, chat(1) | {"w": "0.25"}]
    out = varprep.pad(tokenized(tmp_path, records, weight_column="w"), seq_len=32, output=tmp_path / "rows")
    assert [[w for w in row if w] for row in table(out)["loss_weights"].to_pylist()] == [
        [1.5] * 3 + [6] * 3,
        [0.25] * 3,
    ]
    assert manifest(out)["splits"]["train"]["ledger"]["skipped"] == {"weight 0": 1}
    assert "loss_weights=1.5 x 3, 6 x 3" in varprep.show(out)
    assert varprep.verify(out, source="all", workers=1)["problems"] == []


def test_weights_of_0_and_1_add_no_column(tmp_path):
    examples = tokenized(tmp_path, [chat(1, 0) | {"w": 1}, chat(1) | {"w": 0}], weight_column="w")
    out = varprep.pack(examples, seq_len=32, target="llama-factory", output=tmp_path / "rows")
    assert "loss_weights" not in table(out).column_names


def test_a_target_that_would_ignore_weights_refuses_them(tmp_path):
    with pytest.raises(varprep.UsageError, match="torchtune would ignore this data's weights"):
        varprep.pack(tokenized(tmp_path, [chat(0.5)]), seq_len=32, target="torchtune")


@pytest.mark.parametrize("memory", ["", "--memory 1kB"])
def test_weights_that_first_turn_up_late_in_a_pipe_are_kept(shell, tmp_path, memory):
    for name, weights in {"a": 1, "b": 0.5, "c": 1}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [chat(weights)] * 3)
    start = f"varprep tokenize a.jsonl b.jsonl c.jsonl --tokenizer {tiny_tokenizer()}"
    shell(f"{start} | varprep pad --seq-len 16 {memory} -o piped")
    assert [max(row) for row in table(tmp_path / "piped")["loss_weights"].to_pylist()] == [1] * 3 + [0.5] * 3 + [1] * 3


def test_token_columns_pass_through_pipes_and_open_with_datasets(shell, tmp_path):
    import datasets

    pq.write_table(pa.Table.from_pylist(scored(9)), tmp_path / "in.parquet")
    start = f"varprep tokenize in.parquet --tokenizer {tiny_tokenizer()} --token-column top --weight-column w"
    shell(f"{start} | varprep pack --seq-len 16 | varprep repeat-epochs --epochs 2 -o piped")
    examples = varprep.tokenize(
        tmp_path / "in.parquet", tokenizer=tiny_tokenizer(), token_column="top", weight_column="w"
    )
    direct = varprep.repeat_epochs(varprep.pack(examples, seq_len=16), epochs=2, output=tmp_path / "direct")
    assert shard_bytes(tmp_path / "piped") == shard_bytes(direct.path)
    assert datasets.load_from_disk(direct.path)["train"][0] == table(direct).to_pylist()[0]


def test_padding_in_the_input_takes_its_values_with_it(tmp_path):
    record = {"input_ids": [2, 7, 8, 2], "attention_mask": [0, 1, 1, 0], "score": [9.0, 0.5, 1.5, 9.0]}
    out = tokenized(tmp_path, [record], token_column=["score"], output=tmp_path / "out")
    assert table(out)["score"].to_pylist() == [[0.5, 1.5]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"w": -1}, "from 0 up"),
        ({"w": "nan"}, "from 0 up"),
        ({"w": "inf"}, "from 0 up"),
        ({"w": "high"}, "from 0 up"),
        ({"w": [2, 3]}, "from 0 up"),
        ({"w": 1e39}, "Scale the weights"),
        ({"w": None}, "is null"),
        ({"score": [0.5]}, "has 1 entries and input_ids 2"),
        ({"score": [[0.5], [0.5]]}, "a list of 1 for each token"),
        ({"score": [0.5, None]}, "is not a list with a number"),
        ({"score": [0.5, 1e39]}, "finite"),
        ({"score": 3}, "not a list"),
        ({"top": [[1, 2, 3], [1, 2, 3]]}, "other records a list of 2"),
        ({"top": [[1, 2], [1]]}, "differ in width"),
        ({"top": [[1, 2], [1, 2**31]]}, "int32"),
        ({"top": None}, "is null"),
    ],
)
def test_a_wrong_weight_or_column_is_a_bad_record(tmp_path, change, cause):
    good = {"input_ids": [7, 8], "top": [[1, 2], [3, 4]], "score": [0.5, 1], "w": 2}
    records = [good | change, good, good]
    with pytest.raises(varprep.VarprepError, match=f"in.jsonl line 1: .*{cause}"):
        tokenized(tmp_path, records, **SCORED_COLUMNS)
    out = tokenized(tmp_path, records, on_bad_record="skip", output=tmp_path / "out", **SCORED_COLUMNS)
    assert (
        table(out).select(["top", "score", "token_weights"]).to_pylist()
        == [{"top": good["top"], "score": good["score"], "token_weights": [2, 2]}] * 2
    )


@pytest.mark.parametrize(
    ("records", "options", "remedy"),
    [
        (samples.texts(2), {"token_column": ["level"]}, "Tokenize first"),
        (samples.texts(2), {"weight_column": "w"}, "no such column"),
        (samples.pairs(2), {"weight_column": "w"}, "no trainer would apply it"),
        (scored(2), {"token_column": ["labels"]}, "Rename"),
        (scored(2), {"token_column": ["other"]}, "no such column"),
    ],
)
def test_a_column_that_cannot_be_used_is_refused(tmp_path, records, options, remedy):
    with pytest.raises(varprep.UsageError, match=remedy):
        tokenized(tmp_path, records, **options)


def test_a_blend_takes_weights_from_some_sources_but_token_columns_only_from_all(tmp_path):
    plain = tokenized(tmp_path, samples.texts(1))
    out = varprep.pad(varprep.mix([plain, tokenized(tmp_path, [chat(2)])]), seq_len=64, output=tmp_path / "rows")
    assert [set(row) for row in table(out)["loss_weights"].to_pylist()] == [{0, 1}, {0, 2}]
    with pytest.raises(varprep.VarprepError, match="token column score"):
        varprep.mix([plain, tokenized(tmp_path, scored(2), **SCORED_COLUMNS)])


def test_stats_and_show_name_every_column(shell, tmp_path):
    examples = tokenized(tmp_path, scored(5), **SCORED_COLUMNS)
    out = varprep.pack(examples, seq_len=64, align=4, source_ids=True, output=tmp_path / "rows")
    assert [tuple(column.values()) for column in varprep.stats(out)["extra_columns"]] == [
        ("loss_weights", "float32", None),
        ("source_ids", "int32", None),
        ("top", "int32", 2),
        ("score", "float32", None),
    ]
    assert "2 x int32 for each token" in shell("varprep stats rows").stdout
    first = table(out)["input_ids"][0][0].as_py()
    assert all(fact in varprep.show(out) for fact in (f"top=[[{first}, {first + 1}], ", "score=[-", "source 0 ("))
    assert "token_weights=" in varprep.show(examples)


def test_wide_token_columns_make_batches_of_fewer_tokens(tmp_path):
    records = [{"input_ids": [7] * 100, "top": np.ones((100, 512), np.float32).tolist()}] * 3
    rows = varprep.pad(tokenized(tmp_path, records, token_column="top"), seq_len=100)
    run = varprep.repeat_epochs(rows, epochs=20, output=tmp_path / "run")
    assert max(batch.nbytes for batch in table(run).to_batches()) < 5e6 < table(run).nbytes


def test_each_answer_keeps_its_weight_when_a_chat_becomes_several_examples(tmp_path):
    forgetful = tmp_path / "template.jinja"
    thought = "{{ 'w9 ' if loop.last and message.role == 'assistant' }}"  # as Qwen3 keeps only the last reasoning
    forgetful.write_text(samples.TEMPLATE.replace("{{ message.content }}", thought + "{{ message.content }}"))
    options = {"chat_template": forgetful, "train_on": "each", "weight_column": "w"}
    out = varprep.pad(tokenized(tmp_path, [chat(0.5, 0, 2) | {"w": 3}], **options), seq_len=32, output=tmp_path / "out")
    assert [[w for w in row if w] for row in table(out)["loss_weights"].to_pylist()] == [[1.5] * 4, [6] * 4]
    assert varprep.verify(out, source="all", workers=1)["problems"] == []


def test_a_recipe_takes_the_same_options(tmp_path):
    stages = [{"pack": {"seq-len": 16, "align": 4, "loss-weights": "example", "source-ids": True}}]
    inputs = [{"path": "in.jsonl", "token-column": ["top", "score"], "weight-column": "w"}]
    examples = tokenized(tmp_path, scored(9), **SCORED_COLUMNS)
    recipe = {"tokenizer": tiny_tokenizer(), "inputs": inputs, "stages": stages, "output": "out"}
    out = varprep.run(write_jsonl(tmp_path / "recipe.yaml", [recipe]), no_cache=True)
    rows = varprep.pack(
        examples, seq_len=16, align=4, loss_weights="example", source_ids=True, output=tmp_path / "rows"
    )
    assert shard_bytes(out.path) == shard_bytes(rows.path)
