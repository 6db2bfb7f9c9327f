import re
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests.samples import IGNORE, WORDS, chats, manifest, pairs, table, texts, tiny_tokenizer, unpaired, write_jsonl
from varprep.inspection import marks, terminal

NAMES = ["<unk>", "<s>", "</s>", "<system>", "<user>", "<assistant>", *WORDS]
LINE = re.compile(r"    (trained|masked|padding) +([\d,]*) ┃(.*)")


def tokenized(path, records, tokenizer=None, **options):
    return varprep.tokenize(write_jsonl(path, records), tokenizer=tokenizer or tiny_tokenizer(), **options)


def stretches(text):
    return [match.groups() for line in text.split("\n") if (match := LINE.fullmatch(line))]


def cells(text):
    """Every token of the tiny tokenizer that is shown, with its role."""
    found = []
    for role, count, shown in stretches(text):
        tokens = [shown] * int(count) if role == "padding" else shown.split()
        assert len(tokens) == int(count)
        found += [(token, role) for token in tokens]
    return found


def headings(text):
    return [line for line in text.splitlines() if re.match(r"(validation )?(row|example) ", line)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("run")
    rows = varprep.pad(varprep.split(tokenized(home / "chats.jsonl", chats(53)), validation=5), seq_len=64)
    options = {"batch_size": 2, "world_size": 3, "grad_accum": 2, "shard_size": 8000}
    return varprep.repeat_epochs(rows, epochs=2, output=home / "run", **options).path


@pytest.mark.parametrize("target", ["hf", "trl", "llama-factory", "torchtune"])
def test_packed_rows_are_shown_as_their_columns_are(tmp_path, target):
    mixed = varprep.mix([tokenized(tmp_path / "a.jsonl", texts(15, 60)), tokenized(tmp_path / "b.jsonl", chats(15))])
    out = varprep.pack(mixed, seq_len=40, target=target, output=tmp_path / "out")
    shown, rows = cells(varprep.show(out, limit=999)), table(out).to_pylist()
    assert [token for token, _ in shown] == [NAMES[n] for row in rows for n in row.get("input_ids") or row["tokens"]]
    assert [role == "trained" for _, role in shown] == [label != IGNORE for row in rows for label in row["labels"]]
    assert sum(role == "padding" for _, role in shown) == manifest(out)["splits"]["train"]["padding"]


@pytest.mark.parametrize(("make", "sides"), [(chats, [""]), (unpaired, [""]), (pairs, ["chosen_", "rejected_"])])
def test_padded_rows_are_shown_as_their_columns_are(tmp_path, make, sides):
    out = varprep.pad(tokenized(tmp_path / "data.jsonl", make(20)), seq_len=24, output=tmp_path / "out")
    assert cells(varprep.show(out, limit=999)) == [
        (NAMES[token], "trained" if label != IGNORE else "masked" if seen else "padding")
        for row in table(out).to_pylist()
        for side in sides
        for token, label, seen in zip(
            *(row[side + name] for name in ("input_ids", "labels", "attention_mask")), strict=True
        )
    ]


def test_a_trainer_that_knows_no_boundaries_masks_only_the_start_of_a_row(tmp_path):
    rows = varprep.pack(tokenized(tmp_path / "text.jsonl", texts(20, 5)), seq_len=16, target="nanotron")
    assert [role for _, role in cells(varprep.show(rows, rows=1))] == ["masked"] + ["trained"] * 16


def test_no_padding_is_shown_where_none_is_stored(tmp_path):
    rows = varprep.pad(tokenized(tmp_path / "chats.jsonl", chats(5)), seq_len=99, target="axolotl")
    assert {role for _, role in cells(varprep.show(rows))} == {"masked", "trained"}


def test_each_piece_names_its_line_and_its_place_there(tmp_path):
    records = texts(12, 40)
    text = varprep.show(varprep.pack(tokenized(tmp_path / "text.jsonl", records), seq_len=16), limit=999)
    pieces = text.split("\n  piece ")[1:]
    assert len(pieces) > 12
    for piece in pieces:
        line, offset = re.search(r"text.jsonl line (\d+) · [\d of]+ tokens(?:, from token (\d+))?", piece).groups()
        whole = ["<s>", *records[int(line) - 1]["text"].split(), "</s>"]
        shown = [token for token, role in cells(piece) if role != "padding"]
        assert shown == whole[int(offset or 0) :][: len(shown)]


def test_examples_show_their_kept_columns_and_labels(tmp_path):
    text = varprep.show(tokenized(tmp_path / "text.jsonl", [{"text": "w1", "level": "hard"}], keep="level"))
    assert "level=hard" in text
    assert stretches(text) == [("trained", "3", "<s> w1 </s>")]
    records = [{"prompt": "w1", "completion": " w2", "label": label} for label in (False, True)]
    assert re.findall("label (.*?) ", varprep.show(tokenized(tmp_path / "kto.jsonl", records))) == ["false", "true"]


def test_rows_are_chosen_by_number_step_and_split(run):
    def numbers(**options):
        return [int(re.search(r"\d+", line)[0]) for line in headings(varprep.show(run, **options))]

    assert numbers() == [0, 1, 2]
    assert numbers(rows="95,3-5,4") == numbers(rows=[range(3, 6), 95]) == [3, 4, 5, 95]
    assert numbers(step=7, limit=2) == [84, 85]
    assert headings(varprep.show(run, step=5)) == [
        line for line in headings(varprep.show(run, limit=999)) if " step 5 " in line
    ]
    assert headings(varprep.show(run, rows=68))[0].startswith("row 68 · step 5 · micro-batch 1 · rank 1 · epoch 1 ")
    shown = [token for token, _ in cells(varprep.show(run, split="validation", rows=4))]
    assert shown == [NAMES[token] for token in table(run, "validation")["input_ids"][4].as_py()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 96}, "no row 96. train has rows 0 to 95"),
        ({"rows": "0-99999999999999999999"}, "train has rows 0 to 95"),
        ({"rows": "5-2"}, "--rows takes"),
        ({"step": 8}, "steps 0 to 7"),
        ({"step": 0, "rows": 0}, "Give one"),
        ({"step": 0, "split": "validation"}, "has no steps"),
    ],
)
def test_a_wrong_choice_names_what_there_is(run, options, message):
    with pytest.raises(varprep.UsageError, match=message):
        varprep.show(run, **options)


def test_only_the_shard_that_holds_a_row_is_read(tmp_path):
    out = tokenized(tmp_path / "text.jsonl", texts(200), output=tmp_path / "out", shard_size=4000)
    expected, shards = varprep.show(out, rows=199), manifest(out)["splits"]["train"]["shards"]
    assert len(shards) > 2
    for shard in shards[:-1]:
        (tmp_path / "out" / shard["data"]["path"]).unlink()
        (tmp_path / "out" / shard["provenance"]["path"]).unlink()
    assert varprep.show(out, rows=199) == expected


def test_a_pipe_and_a_url_show_what_the_folder_does(tmp_path, shell):
    examples = tokenized(tmp_path / "chats.jsonl", chats(30), output=tmp_path / "examples")
    expected = varprep.show(varprep.pack(examples, seq_len=64, output=tmp_path / "rows"), rows="2,7")
    assert shell("varprep pack examples --seq-len 64 | varprep show --rows 2,7").stdout == expected
    assert varprep.show(f"file://{tmp_path}/rows", rows="2,7") == expected


def test_colour_adds_nothing_but_colour_and_obeys_no_color(run, monkeypatch):
    plain, colored = varprep.show(run), varprep.show(run, color="always")
    assert "\x1b" not in plain
    assert re.sub("\x1b\\[\\d+m", "", colored) == plain
    assert len(set(re.findall(r"\x1b\[(\d+)m    (?:trained|masked|padding)", colored))) == 3
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "")
    assert varprep.show(run) == colored
    monkeypatch.setenv("NO_COLOR", "1")
    assert (varprep.show(run), varprep.show(run, color="always")) == (plain, colored)


def test_data_neither_drives_the_terminal_nor_passes_for_a_mark(tmp_path, gpt2):
    prompt = "\x1b[2J\r\x9b\u202e\\x1b ↵\n    trained     1 ┃forged\n🦜 "
    text = varprep.show(tokenized(tmp_path / "a\x07\n.jsonl", [{"prompt": prompt, "completion": "\t日本"}], gpt2))
    assert {c for c in text if unicodedata.category(c) in ("Cc", "Cf")} == {"\n"}
    assert r"a⟨\x07⟩↵.jsonl line 1" in text
    assert [(role, shown) for role, _, shown in stretches(text)] == [
        ("masked", r"⟨\x1b⟩[2J⟨\r⟩⟨\x9b⟩⟨\u202e⟩\x1b ⟨\u21b5⟩↵"),
        ("masked", r"    trained     1 ⟨\u2503⟩forged↵"),
        ("masked", "🦜␣"),
        ("trained", "⇥日本<|endoftext|>"),
    ]


@given(st.text(st.characters() | st.sampled_from("↵⇥␣⟨⟩┃\\x1b \n\t")))
def test_the_data_can_be_read_back_from_its_marks(text):
    def meaning(match):
        return {"↵": "\n", "⇥": "\t", "␣": " "}.get(match[0]) or match[0][1:-1].encode().decode("unicode_escape")

    assert marks.MARK.sub(meaning, marks.one_line(text)) == text


@given(st.text("ab 日"), st.integers(2, 9))
def test_wrapping_fits_the_terminal_and_loses_nothing(line, width):
    parts = terminal.wrap_line(line, width)
    assert "".join(parts) == line
    assert max(len(part) + part.count("日") for part in parts) <= width
