"""Rows that share prefixes hold exactly the examples that padded rows do, as seen through their mask."""

import collections
import itertools
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests import samples
from tests.samples import EOS, IGNORE
from varprep.inspection import sharing
from varprep.options.export import FORMAT_NAMES
from varprep.options.stages import TARGET_NAMES


def branching(count, seed, *, scored=False):
    """Tokenized records, each of which goes on from some point of an earlier one. Masks begin anywhere."""
    rng, records = random.Random(seed), []
    for _ in range(count):
        earlier = rng.choice(records)["input_ids"] if records and rng.random() < 0.9 else []
        ids = earlier[: rng.choice([rng.randint(0, 24), 24])] + rng.choices(range(6, 9), k=rng.randint(0, 8))
        ids += [9] * (3 - len(ids))
        prompt = rng.choice([len(ids) - 1, rng.randint(1, len(ids) - 1)]) if records else len(ids) - 1
        record = {"input_ids": ids, "labels": [IGNORE] * prompt + ids[prompt:]}
        if scored:
            record |= {"w": rng.choice([0.5, 2]), "score": [rng.choice([1.0] * 30 + [2.0]) for _ in ids]}
        records.append(record)
    return records


def agent_chats(count, seed=0, systems=2):
    """With `train_on="each"`, the examples of a chat share its turns, and many chats a system prompt."""
    return [
        {"messages": [{"role": "system", "content": " ".join([f"w{number % systems}"] * 20)}, *chat["messages"]]}
        for number, chat in enumerate(samples.chats(count, 6, seed))
    ]


def alike_pairs(count, seed):
    rng = random.Random(seed)
    return [
        pair | {"prompt": "w5 " * rng.choice([0, 12]) + rng.choice(["w7", pair["prompt"]])}
        for pair in samples.pairs(count, 6, seed)
    ]


def tokenized(folder, records, name="records", **options):
    path = samples.write_jsonl(Path(folder, f"{name}.jsonl"), records)
    return varprep.tokenize(path, tokenizer=samples.tiny_tokenizer(), workers=1, **options)


def sequences_of(row):
    """What a model sees and learns through the mask: for each leaf, a value of each column for each token."""
    ends, found, first_own = row["subtree_ends"], [], 0
    for leaf in (cell for cell, end in enumerate(ends) if end == cell + 1):
        seen = [cell for cell in range(leaf + 1) if leaf < ends[cell]]
        assert [row["position_ids"][cell] for cell in seen] == list(range(len(seen)))
        trained = [cell for cell in seen if cell >= first_own and row["labels"][cell] != IGNORE]
        assert all(cell - 1 in seen for cell in trained)
        if trained:
            found.append(described(row, "tree_ids", seen, trained))
        else:
            assert leaf == len(ends) - 1 and seen[0] == first_own and {row["tree_ids"][c] for c in seen} == {EOS}
        first_own = leaf + 1
    return found


def described(row, ids, cells, trained, prefix=""):
    of_all = [tuple(row[name][cell] for cell in cells) for name in (prefix + ids, "score") if name in row]
    names = [name for name in (prefix + "labels", "loss_weights", "source_ids") if name in row]
    return *of_all, tuple((cells.index(cell), *(row[name][cell] for name in names)) for cell in trained)


def padded_sequences(row):
    for prefix in ("chosen_", "rejected_") if "chosen_labels" in row else ("",):
        cells = list(range(sum(row[prefix + "attention_mask"])))
        yield described(row, "input_ids", cells, [c for c in cells if row[prefix + "labels"][c] != IGNORE], prefix)


def examples_in(folder, split="train"):
    """How often the rows hold each example. A pair is its two sides, chosen first."""
    rows, sides = samples.table(folder, split).to_pylist(), 2 if samples.manifest(folder)["kind"] == "pairs" else 1
    found = [each for row in rows for each in (sequences_of(row) if "tree_ids" in row else padded_sequences(row))]
    return collections.Counter(zip(*(found[side::sides] for side in range(sides)), strict=True))


def saved(dataset, folder, **options):
    path = dataset.save(folder, workers=1, **options)
    assert varprep.verify(path, source="all", workers=1)["problems"] == []
    return path


@settings(max_examples=15)
@given(seed=st.integers(0, 2**32))
def test_each_epoch_holds_the_examples_of_padded_rows_in_any_layout(seed):
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), rng.choice([1, 3, 30, 60])
        records, reading, shape = rng.choice(
            [
                (branching(count, seed), {}, {"source_ids": True}),
                (branching(count, seed, scored=True), {"weight_column": "w", "token_column": ["score"]}, {}),
                (agent_chats(count, seed), {"train_on": "each"}, {"loss_weights": "example"}),
                (agent_chats(count, seed), {}, {"overflow": "truncate-left"}),
                (agent_chats(count, seed), {}, {"overflow": "window", "loss_weights": "example"}),
                (alike_pairs(count, seed), {}, {}),
            ]
        )
        examples = tokenized(folder, records, **reading)
        shape = shape | {"seq_len": rng.choice([48, 70, 200]), "workers": 1}
        expected = examples_in(saved(varprep.pad(examples, **shape), folder / "padded"))
        strategy = rng.choice(["best", "best", "ordered"])
        trees = varprep.pack(examples, share_prefixes=True, strategy=strategy, seed=seed, **shape)
        assert examples_in(saved(trees, folder / "trees")) == expected

        # Planned from memory or from any folder, a run has the same bytes.
        planning = {"epochs": 3, "workers": 1}
        run = saved(varprep.repeat_epochs(trees, **planning), folder / "run")
        assert examples_in(run) == collections.Counter({example: 3 * times for example, times in expected.items()})
        stored = rng.choice([folder / "trees", saved(trees, folder / "indexed", layout="indexed")])
        again = varprep.repeat_epochs(stored, **planning).save(folder / "again", workers=1, layout="rendered")
        assert samples.shard_bytes(again) == samples.shard_bytes(run)


def test_a_row_is_laid_out_depth_first_and_forks_before_an_answer(tmp_path):
    records = [
        {"input_ids": [10, 11, 12, 20, 21], "labels": [IGNORE] * 3 + [20, 21]},
        {"input_ids": [10, 11, 13, 30, 31], "labels": [IGNORE] * 3 + [30, 31]},
        {"input_ids": [10, 11, 13, 40, 41], "labels": [IGNORE] * 3 + [40, 41]},
    ]
    trees = varprep.pack(tokenized(tmp_path, records), seq_len=13, share_prefixes=True)
    assert samples.table(saved(trees, tmp_path / "trees")).to_pylist() == [
        {
            "tree_ids": [10, 11, 12, 20, 21, 13, 30, 31, 13, 40, 41, EOS, EOS],
            "labels": [IGNORE, IGNORE, IGNORE, 20, 21, IGNORE, 30, 31, IGNORE, 40, 41, IGNORE, IGNORE],
            "position_ids": [0, 1, 2, 3, 4, 2, 3, 4, 2, 3, 4, 0, 1],
            "subtree_ends": [11, 11, 5, 5, 5, 8, 8, 8, 11, 11, 11, 13, 13],
        }
    ]


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    return tokenized(tmp_path_factory.mktemp("agents"), agent_chats(300), train_on="each")


def tree_size(folder):
    """The nodes of the prefix tree of some examples."""
    every = samples.table(folder)["input_ids"].to_pylist()
    return len({tuple(ids[:length]) for ids in every for length in range(1, len(ids) + 1)})


def test_rows_come_near_the_prefix_tree_and_differ_between_epochs(agents, tmp_path):
    trees = varprep.pack(agents, seq_len=512, share_prefixes=True)
    run = saved(varprep.repeat_epochs(trees, epochs=2), tmp_path / "run")
    rows = [tuple(ids) for ids in samples.table(run)["tree_ids"].to_pylist()]
    assert len(rows) / 2 <= 1.15 * tree_size(agents.save(tmp_path / "examples")) / 512
    assert len(set(rows)) > 0.9 * len(rows)
    # The rows of the two system prompts are mixed, and not one half of the epoch each.
    changes = sum(before[2] != after[2] for before, after in itertools.pairwise(rows))
    assert changes > len(rows) / 4


def test_sharing_takes_no_more_rows_than_ordinary_packing(tmp_path):
    """Two answers and their prompt take over half a row, and three examples by themselves fit."""
    prompts = [[6 + number] * 16 for number in range(30)]
    rng = random.Random(0)
    answers = [(p, [100 + a] * rng.randint(60, 110)) for p in prompts for a in (0, 1)]
    examples = tokenized(tmp_path, [{"input_ids": p + a, "labels": [IGNORE] * 16 + a} for p, a in answers])
    assert len(varprep.pack(examples, seq_len=310, share_prefixes=True)) <= len(varprep.pack(examples, seq_len=310))


def test_ranks_are_balanced_by_the_cells_that_attention_visits(agents, tmp_path):
    def imbalance(**options):
        trees = varprep.pack(agents, seq_len=128, share_prefixes=True)
        run = varprep.repeat_epochs(trees, epochs=1, world_size=2, grad_accum=4, **options)
        folder = run.save(tmp_path / "run", overwrite=True)
        costs = []
        for row in samples.table(folder).to_pylist():
            used = max(cell for cell, label in enumerate(row["labels"]) if label != IGNORE) + 1
            costs.append(sum(2 * position + 1 for position in row["position_ids"][:used]))
        loads = [(sum(costs[at : at + 8 : 2]), sum(costs[at + 1 : at + 8 : 2])) for at in range(0, len(costs), 8)]
        measured = sum(max(pair) / (sum(pair) / 2) for pair in loads) / len(loads)
        assert varprep.stats(folder)["balance"]["mean"] == pytest.approx(measured)
        return measured - 1

    assert imbalance() < imbalance(balance_steps=0) / 2


def test_a_weighted_run_keeps_its_shares_and_a_chats_examples_together(agents, tmp_path):
    small = tokenized(tmp_path, agent_chats(10, seed=1, systems=1), "small", train_on="each")
    trees = varprep.pack(varprep.mix([agents, small], weights=[3, 1]), seq_len=256, share_prefixes=True)
    figures = varprep.stats(saved(varprep.repeat_epochs(trees, steps=20, batch_size=2), tmp_path / "run"))
    assert figures["sources"][1]["tokens"] / figures["tokens"] == pytest.approx(0.25, abs=0.01)
    whole = varprep.stats(varprep.pack(agents, seq_len=256, share_prefixes=True))
    assert figures["tokens"] / figures["rows"] > 0.9 * whole["tokens"] / whole["rows"]


def test_a_later_phase_trains_the_rest_and_a_filter_mends_its_rows(agents, tmp_path):
    def trees(width):
        return varprep.pack(agents, seq_len=width, share_prefixes=True)

    first = saved(varprep.repeat_epochs(trees(256), steps=10), tmp_path / "first")
    second = saved(varprep.repeat_epochs(trees(128), epochs=1, after=[first]), tmp_path / "second")
    joined, everything = saved(varprep.join([first, second]), tmp_path / "joined"), examples_in(first)
    assert examples_in(joined) == everything + examples_in(second) == examples_in(trees(256).save(tmp_path / "all"))
    filtered = examples_in(saved(varprep.filter(joined, where="line % 3 > 0"), tmp_path / "filtered"))
    assert filtered < examples_in(joined)
    plain = varprep.repeat_epochs(varprep.pack(agents, seq_len=256), epochs=1, after=[first])
    with pytest.raises(varprep.UsageError, match="--share-prefixes"):
        varprep.join([first, plain])


@pytest.mark.parametrize(
    ("rule", "kept"), [("truncate", (21, 9, 9)), ("truncate-prompt", (13, 13, 13)), ("truncate-left", (2, 18, 18))]
)
def test_a_long_pair_fills_its_row_with_one_prompt(tmp_path, rule, kept):
    pair = {"prompt": "w2 " * 20, "chosen": " w0" * 30, "rejected": " w1" * 30}
    trees = varprep.pack(tokenized(tmp_path, [pair]), seq_len=40, share_prefixes=True, overflow=rule)
    ((chosen, rejected),) = examples_in(saved(trees, tmp_path / "trees"))
    assert (len(chosen[0]) - len(chosen[-1]), len(chosen[-1]), len(rejected[-1])) == kept


def test_stats_foretells_the_rows_and_estimates_them_from_a_sample(agents, monkeypatch):
    (forecast,) = varprep.stats(agents, widths=[256])["widths"]
    rows = varprep.stats(varprep.pack(agents, seq_len=256, share_prefixes=True))
    saved_share = rows["shared_tokens"] / rows["tokens"]
    assert rows["tokens"] - rows["shared_tokens"] + rows["padding"] == 256 * rows["rows"]
    expected = {"rows": rows["rows"], "fill": rows["fill"], "saved_share": saved_share, "trained_share": 1}
    assert forecast["shared"] == pytest.approx(expected | {"exact": True})
    monkeypatch.setattr(sharing, "_SAMPLE_EXAMPLES", 250)
    (forecast,) = varprep.stats(agents, widths=[256])["widths"]
    assert forecast["shared"] == pytest.approx(expected | {"exact": False}, rel=0.1)


def test_stats_says_what_each_way_keeps_of_pairs(tmp_path):
    pairs = tokenized(tmp_path, samples.pairs(30))
    figures = varprep.stats(pairs, widths=[30])
    (told,), whole = figures["widths"], figures["trained_tokens"]
    made = [varprep.pad(pairs, seq_len=30), *(varprep.pack(pairs, seq_len=30, share_prefixes=s) for s in (True, False))]
    kept = [varprep.stats(rows)["trained_tokens"] / whole for rows in made]
    assert [told["trained_share"], told["shared"]["trained_share"], told["packed_trained_share"]] == pytest.approx(kept)
    assert kept[0] > kept[1] > kept[2]


def test_show_and_the_report_draw_a_rows_tree(tmp_path):
    prompts = [[10, 11, 12, 13, 14], [10, 11, 12, 13, 15], [10, 11, 16]]
    records = [{"input_ids": [*ids, 20, 21], "labels": [IGNORE] * len(ids) + [20, 21]} for ids in prompts]
    trees = varprep.pack(tokenized(tmp_path, records), seq_len=16, share_prefixes=True)
    drawing = ["─┬─┬─━━  piece 1: 7", " │ └─━━  piece 2: 4 shared + 3", " └─━━    piece 3: 2 shared + 3"]
    lines = varprep.show(trees).splitlines()
    assert lines[:4] == [
        "row 0 · 13 tokens, 6 trained, 3 padding · 6 saved by sharing",
        *(f"  {line}" for line in drawing),
    ]
    assert "    shared      4 ┃w4 w5 w6 w7" in lines
    varprep.report(trees, output=tmp_path / "report.html")
    assert "\n".join(drawing) in (tmp_path / "report.html").read_text()


def test_a_small_memory_changes_no_byte(tmp_path, tiny_chunks):
    examples = tokenized(tmp_path, branching(60, 0))

    def built(name, **options):
        trees = varprep.pack(examples, seq_len=48, share_prefixes=True, **options)
        varprep.repeat_epochs(trees, epochs=2, output=tmp_path / name, **options)
        return samples.shard_bytes(tmp_path / name)

    assert built("small", memory=1024) == built("large")


def test_what_knows_no_trees_refuses_them(agents, tmp_path):
    for target in set(TARGET_NAMES) - {"hf"}:
        with pytest.raises(varprep.UsageError, match="--target hf"):
            varprep.pack(agents, seq_len=128, share_prefixes=True, target=target)
    for format in FORMAT_NAMES:
        with pytest.raises(varprep.UsageError, match="share prefixes"):
            varprep.export(varprep.pack(agents, seq_len=128, share_prefixes=True), to=format, output=tmp_path / "out")
    for options in ({"align": 2}, {"max_per_row": 2}, {"sequence_parallel": 2}):
        with pytest.raises(varprep.UsageError, match="Drop one"):
            varprep.pack(agents, seq_len=128, share_prefixes=True, **options)
    with pytest.raises(varprep.UsageError, match="plain text"):
        varprep.pack(tokenized(tmp_path, samples.texts(5)), seq_len=128, share_prefixes=True)
