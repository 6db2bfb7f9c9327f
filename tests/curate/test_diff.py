import json

import varprep
from tests.samples import chats, ids_of, pairs, texts, tiny_tokenizer, write_jsonl


def changes(result, split="train"):
    entries = result["splits"][split].items()
    return {k: [place["line"] for place in v["first"]] for k, v in entries if isinstance(v, dict) and v["examples"]}


def test_examples_are_matched_by_content(tokenized):
    records = texts(40)
    before = tokenized([*records, records[3]])
    assert varprep.diff(before, tokenized([*records, records[3]]))["same"]
    result = varprep.diff(before, tokenized([{"text": "w1 w1 w1"}, *records[:9], *records[10:]]))
    assert changes(result) == {"came": [1], "went": [10, 41]} and not result["same"] and not result["options"]


def test_another_order_is_a_difference(tokenized):
    records = texts(9)
    result = varprep.diff(tokenized(records), tokenized([*records[:4], *records[:3:-1]]))
    assert (result["same"], changes(result), result["splits"]["train"]["first_different_row"]) == (False, {}, 4)


def test_a_changed_mask_and_its_option_are_named(tokenized):
    records = chats(15)
    result = varprep.diff(tokenized(records), tokenized(records, train_on="last"))
    assert changes(result) == {"mask": [n for n, record in enumerate(records, 1) if len(record["messages"]) > 2]}
    assert [(entry["option"], entry["b"]) for entry in result["options"]] == [("tokenize --train-on", "last")]


def test_changed_weights_and_swapped_answers_show(tokenized):
    weighted = [tokenized([{"text": "w1 w2", "w": w}, {"text": "w3", "w": 2}], weight_column="w") for w in (1, 3)]
    assert changes(varprep.diff(*weighted)) == {"values": [1]}
    records = pairs(3)
    swapped = records[1] | {"chosen": records[1]["rejected"], "rejected": records[1]["chosen"]}
    result = varprep.diff(tokenized(records), tokenized([records[0], swapped, records[2]]))
    assert changes(result) == {"came": [2], "went": [2]}


def test_a_run_holds_the_examples_that_it_was_made_from(tokenized, tmp_path):
    records = [record | {"w": 0.3} for record in texts(15, most=60)]
    examples = varprep.mix([tokenized(records, weight_column="w"), tokenized(chats(20, most=2))])
    run = varprep.repeat_epochs(varprep.pack(examples, seq_len=32), epochs=2, output=tmp_path / "run")
    result = varprep.diff(examples, run)
    assert changes(result) == {} and [entry["option"] for entry in result["options"]] == ["pack", "repeat-epochs"]
    long = [line for line, record in enumerate(records, 1) if len(ids_of(record["text"])) > 32]
    assert changes(varprep.diff(run, varprep.truncate(examples, max_length=32))) == {"cut": long}


def test_an_export_that_is_read_back_differs_only_in_options(tokenized, tmp_path):
    examples, folder = tokenized(chats(9)), tmp_path / "olmo"
    varprep.export(examples, to="olmo", output=folder)
    back = varprep.tokenize(folder, tokenizer=folder / ".tokenizer")
    result = varprep.diff(examples, back)
    assert result["options"] and (result["same"], result["same_examples"]) == (False, True)
    assert varprep.diff(examples, back, ignore_options=True)["same"]
    assert not varprep.diff(tokenized(chats(9), train_on="all"), back, ignore_options=True)["same"]
    result = varprep.diff(examples, tokenized(chats(9), add_tokens=["<new>"]), ignore_options=True)
    assert [entry["option"] for entry in result["options"]] == ["vocabulary"] and not result["same_examples"]


def test_ignoring_options_ignores_where_rows_end_but_not_the_order(tokenized, tmp_path):
    examples = tokenized(texts(30))
    padded, packed = varprep.pad(examples, seq_len=256), varprep.pack(examples, seq_len=512)
    result = varprep.diff(padded, varprep.pad(examples, seq_len=512))
    assert (result["same"], result["same_examples"], result["splits"]["train"]["first_different_row"]) == (
        False,
        True,
        0,
    )
    assert varprep.diff(examples, padded, ignore_options=True)["same"]
    assert not varprep.diff(examples, packed, ignore_options=True)["same"]
    varprep.export(packed, to="megatron-bridge", output=tmp_path / "bridge")
    back = varprep.tokenize(tmp_path / "bridge", tokenizer=tmp_path / "bridge/.tokenizer")
    assert varprep.diff(packed, back, ignore_options=True)["same"]


def test_the_command_exits_with_1_if_anything_differs(shell, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", texts(30))
    varprep.tokenize(tmp_path / "a.jsonl", tokenizer=tiny_tokenizer(), output=tmp_path / "a")
    assert shell("varprep diff a a").stdout == "no difference\n"
    said = shell("varprep filter a --where 'line <> 7' | varprep diff a -", status=1).stdout
    assert "train: 1 example removed\n" in said and "a.jsonl line 7\n" in said and "--where 'line <> 7'" in said
    result = json.loads(shell("varprep split a --validation 3 | varprep diff a - --json", status=1).stdout)
    assert changes(result)["went"] == changes(result, "validation")["came"]
