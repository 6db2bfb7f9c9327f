"""The gates for CI, and the command."""

import json

import pytest

import varprep
from tests import samples

# With BOS and EOS, six examples of 4 tokens and two of 12. One record is bad, and one empty.
RECORDS = [{"text": f"w{n} w1" if n < 6 else " ".join([f"w{n}"] * 10)} for n in range(8)] + [{"text": 5}, {"text": ""}]
SKIP = {"on_bad_record": "skip"}
RUN = ("repeat_epochs", {"epochs": 3, "batch_size": 2, "world_size": 4})


def pad(overflow):
    return "pad", {"seq_len": 8, "overflow": overflow}


def failed(copy, **gates):
    return [problem["check"] for problem in copy.verify(**gates)["problems"]]


@pytest.mark.parametrize(
    ("stages", "fill", "dropped", "cut"),
    [
        ([], None, 1 / 9, 0),
        ([pad("split")], 48 / 80, 1 / 9, 0),
        ([pad("truncate")], 40 / 64, 1 / 9, 2 / 8),
        ([pad("truncate"), RUN], 40 / 64, 1 / 9, 2 / 8),
        ([("truncate", {"max_length": 10}), pad("truncate")], 40 / 64, 1 / 9, 2 / 8),
        ([pad("drop")], 24 / 48, 3 / 9, 0),
    ],
)
def test_the_fractions_are_as_the_docs_define_them(build, stages, fill, dropped, cut):
    result = build(RECORDS, *stages, tokenize=SKIP).verify()
    assert (result["fill"], result["dropped"], result["cut"]) == (fill, dropped, cut)


def test_what_is_held_out_or_not_scheduled_is_neither_dropped_nor_cut(build):
    stages = ("split", {"validation": 5}), pad("split"), ("repeat_epochs", {"epochs": 0.5})
    assert failed(build(samples.texts(20), *stages), max_dropped=0, max_cut=0) == []


def test_each_gate_passes_at_its_limit_and_fails_beyond(build):
    copy = build(RECORDS, pad("truncate"), RUN, tokenize=SKIP)
    right = {
        "min_fill": 0.625,
        "max_dropped": 0.12,
        "max_cut": 0.25,
        "seq_len": 8,
        "steps": 3,
        "batch_size": 2,
        "world_size": 4,
        "grad_accum": 1,
    }
    wrong = {
        "min_fill": 0.63,
        "max_dropped": 0.11,
        "max_cut": 0,
        "seq_len": 16,
        "steps": 4,
        "batch_size": 4,
        "world_size": 2,
        "grad_accum": 2,
    }
    assert failed(copy, **right, tokenizer=samples.tiny_tokenizer()) == []
    for name, value in wrong.items():
        assert failed(copy, **right | {name: value}) == [name.replace("_", "-")]


def test_another_tokenizer_fails_with_the_first_id_that_differs(build, gpt2):
    assert "id 0 is '<unk>' here and '!' there" in build(RECORDS, tokenize=SKIP).problem(tokenizer=gpt2)["message"]


def test_a_gate_that_does_not_apply_fails(build):
    examples = build(RECORDS, tokenize=SKIP)
    assert failed(examples, min_fill=0, seq_len=11, steps=1) == ["min-fill", "seq-len", "steps"]
    assert failed(examples, seq_len=12) == []


def test_the_figures_are_those_of_the_shards(build):
    copy = build(samples.chats(20), ("pack", {"seq_len": 64}))
    rows, train = copy.rows(), copy.verify()["splits"]["train"]
    assert train["rows"] == len(rows)
    assert train["trained_tokens"] == sum(label != samples.IGNORE for row in rows for label in row["labels"])


def test_input_needs_source(build):
    with pytest.raises(varprep.UsageError, match="Pass --source too"):
        build(RECORDS, tokenize=SKIP).verify(input=".")


def test_the_command_prints_what_the_function_returns(build, shell):
    copy = build(RECORDS, pad("truncate"), RUN, tokenize=SKIP)
    assert json.loads(shell(f"varprep verify {copy.folder} --json --source all").stdout) == copy.verify(source="all")
    assert shell(f"varprep verify --source {copy.folder}").stdout.endswith("from 1 of 1 input\nok\n")


def test_the_command_exits_with_1_and_names_the_shard_and_row(build, shell):
    copy = build(RECORDS, pad("truncate"), RUN, tokenize=SKIP)
    copy.set(5, 1, input_ids=999)
    done = shell(f"varprep verify {copy.folder} --json", status=1)
    assert done.stderr == f"error: {copy.shard()} row 5: input_ids[1] is 999, outside the vocabulary of 306.\n"
    assert json.loads(done.stdout)["ok"] is False


def test_a_pipe_is_verified_and_leaves_nothing_behind(build, shell, tmp_path):
    copy = build(RECORDS, tokenize=SKIP)
    done = shell(f"varprep pack {copy.folder} --seq-len 16 | varprep verify --seq-len 16 --temp-dir scratch")
    assert done.stdout.endswith("ok\n")
    assert not list((tmp_path / "scratch").iterdir())
