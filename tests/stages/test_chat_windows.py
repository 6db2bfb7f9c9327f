"""`--overflow window`. The oracle shortens lists of messages, and renders each window anew."""

import collections
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests.samples import BOS, EOS, IGNORE, manifest, provenance, table, tiny_tokenizer, write_jsonl
from varprep.plan.coverage import TrainedCounts

OPENERS = {"system": 3, "user": 4, "assistant": 5}
RELEASED = Path(__file__).parents[1] / "released" / "fixtures"


def chat(rng, number=0, most=7):
    """Every answer begins with the chat's number and its own."""
    messages = [{"role": "system", "content": "w299 w298"}] if rng.random() < 0.5 else []
    if rng.random() < 0.2:
        messages.append({"role": "assistant", "content": f"w{number} w99"})
    for turn in range(rng.randint(1, 7)):
        asked, answered = (" ".join(f"w{rng.randrange(100, 290)}" for _ in range(rng.randint(1, most))) for _ in "ab")
        messages.append({"role": "user", "content": asked})
        messages.append({"role": "assistant", "content": f"w{number} w{turn} {answered}"})
        if turn and rng.random() < 0.2:
            messages[-1]["weight"] = 0
    return messages


def words_of(message):
    return [int(word[1:]) + 6 for word in message["content"].split()]


def render(messages):
    return [BOS, *(token for one in messages for token in (OPENERS[one["role"]], *words_of(one), EOS))]


def shortened(messages, last):
    """The chat up to message `last`, from the longest form to the shortest. Each keeps the answer before that."""
    head = next(at for at, one in enumerate(messages) if one["role"] == "user") + 1
    starts = [head, *range(head + 2, last - 1, 2)]
    return [[*range(min(head, last + 1)), *range(start, last + 1)] for start in starts]


def expected_windows(messages, width):
    """The ids and the labels of each window, and how many answers fit in none."""
    answers = [at for at, one in enumerate(messages) if one["role"] == "assistant" and one.get("weight", 1)]
    if len(render(messages)) <= width:
        groups = [(answers, list(range(len(messages))))]
    else:
        groups = []
        for answer in answers:
            fitting = [
                kept for kept in shortened(messages, answer) if len(render([messages[n] for n in kept])) <= width
            ]
            needed = {at for other in groups[-1][0] for at in shortened(messages, other)[-1]} if groups else {-1}
            if fitting and needed <= set(fitting[0]):
                groups[-1] = ([*groups[-1][0], answer], fitting[0])
            elif fitting:
                groups.append(([answer], fitting[0]))
    windows = []
    for trained, kept in groups:
        labels = [IGNORE]
        for at in kept:
            own = [*words_of(messages[at]), EOS]
            labels += [IGNORE, *(own if at in trained else [IGNORE] * len(own))]
        windows.append((render([messages[at] for at in kept]), labels))
    return windows, len(answers) - sum(len(trained) for trained, _ in groups)


def stored_pieces(folder, split="train"):
    rows, used, found = table(folder, split).to_pylist(), collections.Counter(), []
    for piece in provenance(folder, split).to_pylist():
        row, start = rows[piece["row"]], used[piece["row"]]
        used[piece["row"]] = stop = start + piece["length"]
        found.append((row["input_ids"][start:stop], row["labels"][start:stop]))
    return found


def trained_answers(pieces):
    """How often each answer is trained, by the numbers of its chat and its turn."""
    found = collections.Counter()
    for ids, labels in pieces:
        found.update(
            tuple(ids[at + 1 : at + 3]) for at, n in enumerate(ids[:-2]) if n == 5 and labels[at + 1] != IGNORE
        )
    return found


def tokenized(folder, chats, **options):
    path = write_jsonl(folder / "in.jsonl", [{"messages": messages} for messages in chats])
    return varprep.tokenize(path, tokenizer=tiny_tokenizer(), **options)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("chats"), random.Random(1)
    return tokenized(folder, [chat(rng, number, 4) for number in range(40)], output=folder / "examples")


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6), width=st.integers(12, 70), stage=st.sampled_from(["truncate", "pad", "pack"]))
def test_windows_are_the_shortened_chats_and_train_each_answer_once(tmp_path_factory, seed, width, stage):
    folder, rng = tmp_path_factory.mktemp("windows"), random.Random(seed)
    chats = [chat(rng, number) for number in range(6)]
    chats.append([{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}])
    dataset = tokenized(folder, chats)
    out = getattr(varprep, stage)(dataset, seq_len=width, overflow="window", output=folder / "out")
    windows, lost = zip(*(expected_windows(messages, width) for messages in chats), strict=True)
    expected = [window for own in windows for window in own]
    assert sorted(stored_pieces(out)) == sorted(expected)
    figures = varprep.stats(out)
    ledger, trained = figures["splits"]["train"]["ledger"], sum(n != IGNORE for _, labels in expected for n in labels)
    assert (ledger["lost_answers"], ledger["kept"]["trained"]) == (sum(lost), trained)
    assert figures["examples"] == sum(map(bool, windows))
    assert varprep.verify(out, source=True)["problems"] == []
    if stage != "truncate" and (told := varprep.stats(dataset, widths=[width])["widths"][0]["windows"]):
        assert told["padded" if stage == "pad" else "packed"]["rows"] == figures["rows"]
        assert told["lost_answers"] == sum(lost)
        assert told["trained_share"] == pytest.approx(trained / ledger["read"]["trained"])


def test_with_train_on_all_every_token_is_trained_once(tmp_path):
    rng = random.Random(3)
    chats = [[one | {"weight": None} for one in chat(rng, number, 3)] for number in range(20)]
    dataset = tokenized(tmp_path, chats, train_on="all", output=tmp_path / "whole")
    out = varprep.pack(dataset, seq_len=40, overflow="window", output=tmp_path / "out")
    whole, cut = ([n for _, labels in stored_pieces(f) for n in labels[1:] if n != IGNORE] for f in (dataset, out))
    assert manifest(out)["has_windows"] and sorted(cut) == sorted(whole)


def test_every_layout_and_way_gives_the_same_windows(examples, tmp_path, shell):
    options = {"seq_len": 40, "overflow": "window", "loss_weights": "example"}
    direct = varprep.pack(examples, **options, output=tmp_path / "direct")
    indexed = varprep.pack(examples, **options, output=tmp_path / "indexed", layout="indexed")
    base = varprep.convert(examples, output=tmp_path / "base", layout="indexed")
    linked = varprep.pack(base, **options, output=tmp_path / "linked", layout="linked")
    shell(
        "varprep truncate base --max-length 40 --overflow window"
        " | varprep pack --seq-len 40 --loss-weights example -o piped"
    )
    assert table(tmp_path / "piped") == table(direct)
    for name, folder in {"a": indexed, "b": linked}.items():
        assert table(varprep.convert(folder, output=tmp_path / name, layout="rendered")) == table(direct)
        assert varprep.verify(folder, source=True)["problems"] == []
    again = varprep.convert(direct, output=tmp_path / "again", layout="indexed")
    assert manifest(again)["token_files"] == manifest(indexed)["token_files"]
    # Each chat weighs 1, in however many windows.
    assert sum(map(sum, table(direct)["loss_weights"].to_pylist())) == pytest.approx(40)


def test_windows_of_windows_still_train_each_answer_once(examples, tmp_path):
    wide = varprep.truncate(examples, max_length=60, overflow="window", output=tmp_path / "wide")
    out = varprep.pad(wide, seq_len=42, overflow="window", output=tmp_path / "out")
    assert trained_answers(stored_pieces(out)) == trained_answers(stored_pieces(examples))
    assert varprep.verify(out, source=True)["problems"] == []


@pytest.mark.parametrize("by", ["example", "prompt"])
def test_a_chats_windows_stay_on_one_side_of_a_split(examples, tmp_path, by):
    windows = varprep.truncate(examples, max_length=40, overflow="window")
    out = varprep.split(varprep.sort(windows, by="length"), validation=10, by=by, output=tmp_path / "out")
    train, validation = (provenance(out, split)["line"].to_pylist() for split in ("train", "validation"))
    assert len(validation) > len(set(validation)) == 10 and not set(train) & set(validation)


@settings(max_examples=12)
@given(
    widths=st.tuples(st.sampled_from([42, 50, 60]), st.sampled_from([26, 42, 60, 128])),
    overflow=st.sampled_from(["window", "truncate"]),
    stage=st.sampled_from(["pad", "pack", "trees"]),
    by=st.sampled_from([None, "tokens", "trained-tokens", "examples"]),
    layout=st.sampled_from(["rendered", "indexed"]),
    steps=st.integers(3, 25),
    epochs=st.integers(1, 2),
)
def test_a_later_run_finishes_the_pass_at_any_width(
    examples, tmp_path_factory, widths, overflow, stage, by, layout, steps, epochs
):
    folder = tmp_path_factory.mktemp("later")
    rows = varprep.pack(examples, seq_len=widths[0], overflow="window")
    first = varprep.repeat_epochs(rows, steps=steps, batch_size=1, output=folder / "first")

    def in_rows(dataset, **more):
        more |= {"share_prefixes": True} if stage == "trees" else {}
        return (varprep.pad if stage == "pad" else varprep.pack)(dataset, seq_len=widths[1], overflow=overflow, **more)

    rows = in_rows(varprep.mix([examples], weights=[1], by=by, after=first) if by else examples)
    second = varprep.repeat_epochs(rows, epochs=epochs, batch_size=1, after=first, output=folder / "b", layout=layout)
    joined = varprep.join([first, second], output=folder / "joined", layout="rendered") if stage == "pack" else second
    for run in {second, joined}:
        result = varprep.verify(run, source=True)
        assert (result["problems"], result["unchecked"]) == ([], [])
    if stage == "trees":  # `verify` has compared its labels with the inputs
        return
    second = varprep.convert(second, output=folder / "rendered", layout="rendered")
    before, added = (trained_answers(stored_pieces(run)) for run in (first, second))
    wanted = trained_answers(stored_pieces(in_rows(examples, output=folder / "all")))
    times = {before[answer] + added[answer] for answer in wanted}
    assert max(times) - min(times) <= 1 and min(times) >= 1
    assert times == {epochs} or (by and epochs > 1)


@pytest.mark.parametrize("is_saved", [False, True])
def test_whole_chats_after_windows_make_exactly_one_pass(examples, tmp_path, is_saved):
    rows = varprep.pack(examples, seq_len=42, overflow="window")
    first = varprep.repeat_epochs(rows, steps=20, batch_size=1, output=tmp_path / "first")
    blend = varprep.mix([examples], after=first, max_passes=1, output=tmp_path / "blend" if is_saved else None)
    second = varprep.repeat_epochs(varprep.pack(blend, seq_len=128), epochs=1, batch_size=1, output=tmp_path / "second")
    assert trained_answers(stored_pieces(first) + stored_pieces(second)) == trained_answers(stored_pieces(examples))
    assert manifest(second)["sources"][0]["passes_in_all"] == pytest.approx(1)
    assert varprep.verify(second, source=True)["problems"] == []


def test_a_saved_blend_that_holds_two_parts_of_a_chat_accounts_for_it_once(examples, tmp_path):
    rows = varprep.pack(examples, seq_len=36, overflow="window")
    first = varprep.repeat_epochs(rows, steps=50, batch_size=1, output=tmp_path / "first")
    other = varprep.tokenize([{"text": "w1 w2 w3 " * 9}] * 40, tokenizer=tiny_tokenizer())
    blend = varprep.mix([examples, other], weights=[1, 1], after=first, output=tmp_path / "blend")
    second = varprep.repeat_epochs(varprep.pack(blend, seq_len=128), epochs=2, batch_size=1, output=tmp_path / "second")
    assert varprep.verify(second)["problems"] == []


def test_verify_finds_a_pass_that_skips_the_rest_of_a_chat(examples, tmp_path, monkeypatch):
    rows = varprep.pack(examples, seq_len=42, overflow="window")
    first = varprep.repeat_epochs(rows, steps=20, batch_size=1, output=tmp_path / "first")
    at_most = TrainedCounts.at_most
    monkeypatch.setattr(TrainedCounts, "at_most", lambda self, count: (at_most(self, count)[0], self.uneven.take([])))
    rows = varprep.pack(examples, seq_len=128)
    second = varprep.repeat_epochs(rows, epochs=1.5, batch_size=1, after=first, output=tmp_path / "second")
    monkeypatch.undo()
    assert [problem["check"] for problem in varprep.verify(second)["problems"]] == ["repeats"]


def test_a_joined_run_reports_the_cuts_of_its_worst_phase(examples, tmp_path):
    rows = varprep.pack(examples, seq_len=42, output=tmp_path / "short")
    first = varprep.repeat_epochs(rows, steps=5, batch_size=1, output=tmp_path / "first")
    rows = varprep.pack(examples, seq_len=128)
    second = varprep.repeat_epochs(rows, epochs=1, batch_size=1, after=first, output=tmp_path / "second")
    result = varprep.verify(varprep.join([first, second], output=tmp_path / "joined"), max_cut=0.01)
    assert [problem["check"] for problem in result["problems"]] == ["max-cut"]
    assert result["cut"] == varprep.verify(tmp_path / "short")["cut"] > 0.01


def test_the_warning_on_cuts_names_windows_and_they_need_none(examples, caplog):
    varprep.pack(examples, seq_len=42)
    assert "--overflow window" in caplog.text
    caplog.clear()
    varprep.pack(examples, seq_len=42, overflow="window")
    assert "cut or dropped" not in caplog.text


def test_examples_that_were_stored_without_turns_are_refused():
    with pytest.raises(varprep.VarprepError, match="can't find its turns"):
        varprep.pad(RELEASED / "v1" / "examples", seq_len=8, overflow="window")


@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), width=st.integers(12, 50), is_packed=st.booleans())
def test_a_pairs_prompt_loses_whole_turns_by_default(tmp_path_factory, seed, width, is_packed):
    folder, rng, records, expected = tmp_path_factory.mktemp("pairs"), random.Random(seed), [], []
    for messages in [*(chat(rng, n, 4) for n in range(6)), [{"role": "user", "content": "w1"}, None]]:
        messages = [one and {key: one[key] for key in ("role", "content")} for one in messages]
        sides = [{"role": "assistant", "content": " ".join([word] * rng.randint(1, 4))} for word in ("w1", "w2")]
        records.append({"prompt": messages[:-1], "chosen": sides[:1], "rejected": sides[1:]})
        ways = [[messages[at] for at in kept[:-1]] for kept in shortened(messages, len(messages) - 1)]
        whole = [[render([*prompt, side]) for side in sides] for prompt in ways]
        size = (lambda both: sum(map(len, both)) / 2) if is_packed else (lambda both: max(map(len, both)))
        expected.append((next((both for both in whole if size(both) <= width), None), render(ways[-1])))
    dataset = varprep.tokenize(write_jsonl(folder / "in.jsonl", records), tokenizer=tiny_tokenizer())
    if is_packed:
        out = varprep.pack(dataset, seq_len=2 * width, output=folder / "out", max_per_row=1)
    else:
        out = varprep.pad(dataset, seq_len=width, output=folder / "out")
    found = dict(zip(provenance(out)["line"].to_pylist(), table(out).to_pylist(), strict=True))
    for line, (both, shortest_prompt) in enumerate(expected, 1):
        if both and is_packed:
            assert found[line]["input_ids"][: sum(map(len, both))] == both[0] + both[1]
        elif both:
            assert found[line]["chosen_input_ids"][: len(both[0])] == both[0]
        elif line in found:
            assert (
                found[line]["input_ids" if is_packed else "chosen_input_ids"][: len(shortest_prompt)] == shortest_prompt
            )
    assert varprep.verify(out, source=True)["problems"] == []
    assert set(varprep.stats(out)["splits"]["train"]["ledger"]["dropped"]) <= {"no whole turn fits"}


def test_a_pair_with_no_turn_to_spare_loses_the_middle_of_its_question_or_is_dropped(tmp_path):
    def message(role, first, count):
        return {"role": role, "content": " ".join(f"w{first + number}" for number in range(count))}

    sides = {"chosen": [message("assistant", 1, 80)], "rejected": [message("assistant", 2, 80)]}
    records = [{"prompt": [message("system", 0, size), message("user", 100, 200)], **sides} for size in (20, 85)]
    dataset = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", records), tokenizer=tiny_tokenizer())
    out = varprep.truncate(dataset, max_length=126, output=tmp_path / "out")
    (row,) = table(out).to_pylist()
    question = {"role": "user", "content": f"{message('', 100, 25)['content']} {message('', 275, 25)['content']}"}
    assert row["prompt_ids"] == [*render([message("system", 0, 20), question]), 5]
    assert len(row["chosen_ids"]) == len(row["rejected_ids"]) == 50
    assert list(manifest(out)["splits"]["train"]["ledger"]["dropped"]) == ["no whole turn fits"]
