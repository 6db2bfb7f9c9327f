import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests.samples import IGNORE, chats, pairs, texts, tiny_tokenizer, unpaired, write_jsonl
from varprep.model.ledger import Count


def labelled(count, seed):
    """Ids with masks of any pattern."""
    records = []
    for record in texts(count, 20, seed):
        ids = [int(word[1:]) + 6 for word in record["text"].split()]
        records.append({"input_ids": [1, *ids, 2], "labels": [IGNORE, *(IGNORE if n % 5 else n for n in ids), 2]})
    return records


def alike_pairs(count, seed):
    """Answers that differ only after a while, so that a cut may make them equal."""
    return [
        {"prompt": pair["prompt"], **{side: f" {text['text']}{pair[side]}" for side in ("chosen", "rejected")}}
        for pair, text in zip(pairs(count, 4, seed), texts(count, 12, seed + 1), strict=True)
    ]


def build(kind, seed, home):
    def tokenized(make, **options):
        path = write_jsonl(Path(home, f"{make.__name__}.jsonl"), make(25, seed=seed))
        return varprep.tokenize(path, tokenizer=tiny_tokenizer(), **options)

    if kind == "curriculum":
        return varprep.sort(tokenized(texts, keep="level"), by="level")
    if kind == "mix":
        return varprep.mix([tokenized(texts), tokenized(chats)])
    if kind == "last turn":
        return tokenized(chats, train_on="last")
    if kind == "cut before":
        return varprep.truncate(tokenized(chats), max_length=20, overflow="truncate-left")
    return tokenized(kind)


def answers(dataset):
    """Each supervised example with its length. The ledger would not count one that is cut for a second time."""
    pieces = dataset._held.train.pieces
    columns = pieces.source, pieces.example, pieces.copy, pieces.length
    return set(zip(*(column[pieces.plain == 0].tolist() for column in columns), strict=True))


def really(stage, examples, width):
    """What a stage gives, and what it cuts and drops."""
    before = examples._held.train.ledger
    try:
        rows = stage(examples, seq_len=width)
    except varprep.VarprepError as error:
        assert "leaves no train example" in str(error)
        return {"rows": 0, "fill": None}, Count(), before.kept
    figures, after = varprep.stats(rows), rows._held.train.ledger
    return (
        {key: figures[key] for key in ("rows", "fill")},
        Count(len(answers(rows) - answers(examples)), after.cut.tokens - before.cut.tokens),
        after.all_dropped - before.all_dropped,
    )


@pytest.mark.parametrize(
    "kind", [texts, chats, labelled, pairs, alike_pairs, unpaired, "curriculum", "mix", "last turn", "cut before"]
)
@settings(max_examples=6)
@given(seed=st.integers(0, 999), widths=st.lists(st.integers(2, 12) | st.integers(2, 60), min_size=2, max_size=3))
def test_each_width_gives_what_pad_and_pack_give(kind, seed, widths):
    with tempfile.TemporaryDirectory() as home:
        examples = build(kind, seed, home)
        for told in varprep.stats(examples, widths=widths)["widths"]:
            padded, cut, dropped = really(varprep.pad, examples, told["width"])
            assert told["padded"] == padded
            assert (told["cut"], told["dropped"]) == tuple(
                {"examples": c.examples, "tokens": c.tokens} for c in (cut, dropped)
            )
            if kind is unpaired:
                assert told["packed"] is None
            else:
                assert told["packed"] == really(varprep.pack, examples, told["width"])[0]


def test_masks_are_found_in_any_shard(tmp_path):
    examples = varprep.tokenize(write_jsonl(tmp_path / "chats.jsonl", chats(300)), tokenizer=tiny_tokenizer())
    folder = examples.save(tmp_path / "out", shard_size=4000)
    (told,) = varprep.stats(folder, widths=8)["widths"]
    assert 0 < told["padded"]["rows"] < 300
    assert told["padded"] == really(varprep.pad, examples, 8)[0]


def test_the_tokens_beyond_a_width_are_what_truncating_text_would_cut(tmp_path):
    examples = varprep.tokenize(write_jsonl(tmp_path / "text.jsonl", texts(50)), tokenizer=tiny_tokenizer())
    cut = varprep.stats(varprep.truncate(examples, max_length=20))["splits"]["train"]["ledger"]["cut"]
    assert varprep.stats(examples, widths="20")["widths"][0]["beyond"] == {
        key: cut[key] for key in ("examples", "tokens")
    }


def test_the_default_widths_lie_on_both_sides_of_the_median(tmp_path):
    figures = varprep.stats(varprep.tokenize(write_jsonl(tmp_path / "t.jsonl", texts(50)), tokenizer=tiny_tokenizer()))
    assert figures["widths"][0]["width"] < figures["lengths"]["p50"] < figures["widths"][-1]["width"]
