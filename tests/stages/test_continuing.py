"""`--after` and `join`. Every id of the data is used once, so counting ids in the shards tells what was trained."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import varprep
from tests.samples import chats, manifest, pairs, provenance, shard_bytes, table, texts, tiny_tokenizer, write_jsonl
from varprep.base import digests

FIRST_IDS = {"web": 10, "math": 10_000, "new": 15_000}
PAD = 2
FIXTURES = Path(__file__).parents[1] / "released/fixtures"
RELEASED_RUNS = sorted(
    path.parent.relative_to(FIXTURES)
    for path in FIXTURES.glob("*/*/varprep.json")
    if (run := manifest(path.parent)["run"]) and run["steps"] > 1 and manifest(path.parent)["format_version"] < 3
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Tokenized folders: web, math, and grown, which is web in another order with a new file."""
    home = tmp_path_factory.mktemp("sources")
    tokenizer = shutil.copytree(tiny_tokenizer(), home / "tokenizer")
    described = json.loads((tokenizer / "tokenizer.json").read_text())
    described["model"]["vocab"] |= {f"x{number}": number for number in range(306, 20_000)}
    (tokenizer / "tokenizer.json").write_text(json.dumps(described))
    rng, records = random.Random(0), {}
    for name, count in {"web": 150, "math": 30, "new": 40}.items():
        ids = iter(range(FIRST_IDS[name], 20_000))
        records[name] = [{"input_ids": [next(ids) for _ in range(rng.randint(2, 70))]} for _ in range(count)]
    records["grown"] = records["new"] + records["web"][::-1]
    for name, held in records.items():
        varprep.tokenize(write_jsonl(home / f"{name}.jsonl", held), tokenizer=tokenizer, output=home / name)
    return home


def trained(folder, start=0, stop=None, split="train"):
    """The ids in some rows, and how often each is there."""
    rows = varprep.open(folder, split)[start:stop]["input_ids"]
    return Counter(token for row in rows for token in row.tolist() if token != PAD)


def run_of(data, output, seq_len=32, **options):
    return varprep.repeat_epochs(varprep.pack(data, seq_len=seq_len), output=output, **options).path


def assert_sound(folder):
    result = varprep.verify(folder, source="all", workers=1)
    assert result["ok"], result["problems"]


def lone_tokens(ids):
    """Those with no neighbour among `ids`. One token alone has nothing to train."""
    return {token for token in ids if token - 1 not in ids and token + 1 not in ids}


LINKS = st.fixed_dictionaries(
    {
        "names": st.sampled_from([("web",), ("grown",), ("web", "math"), ("grown", "math")]),
        "weight": st.sampled_from([None, 0.1, 1]),
        "tokens": st.sampled_from([None, 1500, 6000]),
        "is_blended_after": st.booleans(),
        "seq_len": st.sampled_from([16, 25, 80]),
        "strategy": st.sampled_from(["best", "concat", "ordered"]),
        "world_size": st.integers(1, 3),
        "seed": st.integers(0, 2),
        "layout": st.sampled_from(["rendered", "indexed"]),
        "stopped_at": st.sampled_from([0.3, 0.7, 1]),
    }
)


@settings(max_examples=20, phases=[Phase.generate])  # shrinking a chain takes minutes
@given(st.lists(LINKS, min_size=2, max_size=4), st.sampled_from([False, False, False, True]))
def test_no_token_is_trained_twice_more_than_another_of_its_source(sources, tmp_path_factory, links, is_padded):
    home, counts, after, parts = tmp_path_factory.mktemp("chain"), Counter(), [], []
    for number, link in enumerate(links):
        given = [sources / name for name in link["names"]]
        is_blended = bool(after) and link["is_blended_after"]
        weights = [1, link["weight"]][: len(given)] if link["weight"] and (is_blended or not after) else []
        data = varprep.mix(given, weights=weights, tokens=link["tokens"] if weights else None, after=after * is_blended)
        if is_padded:
            rows = varprep.pad(data, seq_len=link["seq_len"])
        else:
            rows = varprep.pack(data, seq_len=link["seq_len"], strategy=link["strategy"])
        if varprep.stats(rows)["rows"] < link["world_size"]:
            break
        shape = {"world_size": link["world_size"], "seed": link["seed"], "layout": link["layout"]}
        # A last step that repeats a blend begins its second epoch, of which nothing is promised.
        shape["remainder"] = "drop" if is_blended else None
        run = varprep.repeat_epochs(rows, epochs=1, after=after, output=home / str(number), **shape).path
        assert_sound(run)
        taken, unscheduled = trained(run), manifest(run)["splits"]["train"]["ledger"]["unscheduled"]["tokens"]
        for source in given if after else ():
            ids, total = trained(source).keys(), counts + taken
            most = max((total[token] for token in ids & taken.keys()), default=0)
            behind = {token for token in ids if total[token] < most - 1}
            assert len(behind - lone_tokens(behind)) <= unscheduled * is_blended
        steps = max(1, round(link["stopped_at"] * manifest(run)["run"]["steps"]))
        counts += trained(run, 0, steps * link["world_size"])
        after = [f"{run}@{steps}"]
        parts += after
    whole = varprep.join(parts, output=home / "whole").path
    assert trained(whole) == counts
    assert_sound(whole)


@pytest.mark.parametrize("seq_len", [32, 20, 100])
def test_one_epoch_after_some_steps_is_exactly_the_rest(sources, tmp_path, seq_len):
    main = run_of(sources / "web", tmp_path / "main", epochs=1, world_size=4)
    rest = run_of(sources / "web", tmp_path / "rest", seq_len, epochs=1, world_size=3, after=f"{main}@17")
    before, everything = trained(main, 0, 17 * 4), trained(sources / "web")
    left = set(everything - before)
    assert set(trained(rest).values()) == {1}
    assert left - lone_tokens(left) <= set(trained(rest)) <= left
    assert len(left) - len(trained(rest)) < 10


def test_verify_passes_a_run_whose_passes_hold_different_parts_of_an_example(sources, tmp_path):
    main = run_of(sources / "web", tmp_path / "main", 8, epochs=0.5)
    rows = varprep.pack(varprep.truncate(sources / "web", max_length=8, overflow="split"), seq_len=8)
    assert_sound(varprep.repeat_epochs(rows, epochs=1.3, after=main, output=tmp_path / "rest"))


def test_a_run_can_be_continued_from_its_own_rows_and_goes_on_with_whole_epochs(sources, tmp_path):
    main = run_of(sources / "web", tmp_path / "main", epochs=2, world_size=4)
    rest = varprep.repeat_epochs(main, epochs=2, world_size=3, after=f"{main}@17", output=tmp_path / "rest")
    assert set((trained(main, 0, 17 * 4) + trained(rest)).values()) == {2}
    assert varprep.stats(rest)["sources"][0]["seen"] == {"never": 0, "once": 0, "twice": 1, "more": 0}
    assert_sound(rest)
    with pytest.raises(varprep.UsageError, match="continues another"):
        varprep.repeat_epochs(rest, epochs=1)


def test_steps_that_several_runs_remember_count_once(sources, tmp_path):
    main = run_of(sources / "web", tmp_path / "main", epochs=1, world_size=4)
    second = run_of(sources / "web", tmp_path / "second", steps=10, world_size=4, after=f"{main}@10")
    both = varprep.join([f"{main}@10", second], output=tmp_path / "both").path
    expected = trained(sources / "web") - trained(both)
    for number, after in enumerate([[second], [both], [f"{main}@5", second, both, f"{main}@3:10"]]):
        assert trained(run_of(sources / "web", tmp_path / str(number), epochs=1, after=after)) == expected
        assert sum(steps["stop"] - steps["start"] for steps in varprep.stats(tmp_path / str(number))["history"]) == 20


def test_the_rest_of_a_blend_with_repeats_completes_it(sources, tmp_path):
    blend = varprep.mix([sources / "web", sources / "math"], weights=[1, 1], tokens=7000, output=tmp_path / "blend")
    for strategy in ("best", "concat"):
        rows = varprep.pack(blend, seq_len=32, strategy=strategy)
        main = varprep.repeat_epochs(rows, epochs=1, output=tmp_path / f"main-{strategy}").path
        rest = varprep.repeat_epochs(rows, epochs=1, after=f"{main}@90", output=tmp_path / strategy)
        both = trained(main, 0, 90) + trained(rest)
        assert both.total() == pytest.approx(7000, rel=0.04) and both.keys() <= trained(blend).keys()
        assert_sound(rest)


@pytest.mark.parametrize(
    ("records", "rows"), [(chats(60), varprep.pack), (pairs(60), varprep.pad), (texts(20) * 3, varprep.pad)]
)
def test_chats_pairs_and_duplicates_are_continued_whole(tmp_path, records, rows):
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", records), tokenizer=tiny_tokenizer())
    main = varprep.repeat_epochs(rows(examples, seq_len=42), epochs=1, output=tmp_path / "main").path
    rest = varprep.repeat_epochs(rows(examples, seq_len=99), epochs=1, after=f"{main}@11", output=tmp_path / "rest")
    first = [piece["hash"] for piece in provenance(main).to_pylist() if piece["row"] < 11]
    everything = provenance(examples.save(tmp_path / "examples"))["hash"].to_pylist()
    assert sorted(first + provenance(rest)["hash"].to_pylist()) == sorted(everything)
    assert provenance(rest)["length"] == provenance(rest)["full_length"]
    assert_sound(rest)


def test_a_released_run_can_be_continued(tmp_path):
    released = Path(__file__).parents[1] / "released/fixtures/v1/run"
    rest = varprep.repeat_epochs(released, epochs=1, after=f"{released}@1", output=tmp_path / "rest")
    size = manifest(released)["run"]["batch_size"] * manifest(released)["run"]["world_size"]
    size *= manifest(released)["run"]["grad_accum"]
    left = [p for p in provenance(released).to_pylist() if p["epoch"] == 0 and p["row"] >= size]
    assert left and sorted(p["line"] for p in left) == sorted(provenance(rest)["line"].to_pylist())


def test_a_pipe_folders_and_memory_give_the_same_continued_run(sources, tmp_path, shell):
    main = run_of(sources / "web", tmp_path / "main", epochs=1)
    mix = f"varprep mix {sources}/grown {sources}/math --weights 3,1 --after main@70"
    repeat = "varprep repeat-epochs --epochs 1 --after main@90"
    shell(f"{mix} | varprep pack --seq-len 50 | {repeat} -o piped")
    blend = varprep.mix([sources / "grown", sources / "math"], weights=[3, 1], after=f"{main}@70")
    held = run_of(blend, tmp_path / "held", 50, epochs=1, after=f"{main}@90")
    assert shard_bytes(held) == shard_bytes(tmp_path / "piped")


def test_a_long_history_goes_through_a_pipe_in_parts_and_its_folder_can_be_replaced(sources, tmp_path, monkeypatch):
    main = run_of(sources / "web", tmp_path / "main", epochs=0.5)
    blend = varprep.mix([sources / "web"], after=main, output=tmp_path / "blend")
    with monkeypatch.context() as patch, open(tmp_path / "stream", "w") as stream:
        patch.setattr("varprep.store.pipe._FILE_PART", 1000)
        patch.setattr("sys.stdout", stream)
        varprep.mix([sources / "web"], after=main, output="-")
    direct = shard_bytes(blend)
    assert max(len(data) for path, data in direct.items() if path.startswith(".history")) > 1500
    assert shard_bytes(varprep.convert(tmp_path / "stream", layout="rendered", output=blend, overwrite=True)) == direct


def test_a_history_that_does_not_fit_is_refused(sources, tmp_path, gpt2):
    main = run_of(sources / "web", tmp_path / "main", steps=9)
    other = varprep.tokenize(write_jsonl(tmp_path / "other.jsonl", texts(30)), tokenizer=gpt2)
    stages = [
        lambda data, after: varprep.mix([data], after=after),
        lambda data, after: varprep.split(data, validation=2, after=after),
        lambda data, after: varprep.repeat_epochs(varprep.pad(data, seq_len=99), epochs=1, after=after),
    ]
    for data, after, message in [
        (other, main, "another tokenizer"),
        (sources / "web", f"{main}@10", "has 9 steps"),
        (sources / "web", f"{main}@0", "holds no step"),
        (sources / "web", sources / "web", "is not a run"),
    ]:
        for stage in stages:
            with pytest.raises(varprep.VarprepError, match=message):
                stage(data, after)
    with pytest.raises(varprep.VarprepError, match="main"):
        run_of(sources / "web", main, epochs=1, after=main, overwrite=True)
    assert manifest(main)["run"]["steps"] == 9


def test_new_data_may_follow_a_run_but_not_its_records_with_other_ids(sources, tmp_path, caplog):
    main = run_of(sources / "web", tmp_path / "main", steps=9)
    rest = run_of(varprep.mix([sources / "math"], after=main), tmp_path / "rest", steps=3)
    assert "all of it counts as new" in caplog.text and len(varprep.stats(rest)["history"]) == 1
    path = write_jsonl(tmp_path / "chats.jsonl", chats(30))
    main = run_of(varprep.tokenize(path, tokenizer=tiny_tokenizer()), tmp_path / "chats", 99, steps=3)
    with pytest.raises(varprep.VarprepError, match=r"both have chats\.jsonl, which would be trained again"):
        varprep.mix([varprep.tokenize(path, tokenizer=tiny_tokenizer(), system="w1")], after=main)


def test_weights_may_name_a_source_as_the_earlier_run_did(sources, tmp_path):
    main = run_of(sources / "web", tmp_path / "main", steps=9)
    weights = {"web.jsonl": 1, str(sources / "math"): 1}
    rest = run_of(
        varprep.mix([sources / "web", sources / "math"], weights=weights, after=main), tmp_path / "r", steps=9
    )
    assert [source["name"] for source in varprep.stats(rest)["sources"]] == ["web.jsonl", "math"]


def test_skipped_steps_are_spent_only_once_the_run_has_passed_them(sources, tmp_path):
    main = run_of(sources / "web", tmp_path / "main", epochs=1)
    skipping = varprep.join([f"{main}@10", f"{main}@12:"], output=tmp_path / "skipping").path
    for step, same in ((5, 5), (11, 13)):
        rest = run_of(sources / "web", tmp_path / f"rest-{step}", epochs=1, after=f"{skipping}@{step}")
        assert trained(rest) == trained(main, same)
        assert {steps["name"] for steps in manifest(rest)["history"] if not steps["skipped"]} == {"skipping"}


@pytest.mark.parametrize("name", RELEASED_RUNS, ids=str)
def test_a_released_run_can_be_joined_and_verify_says_what_it_cannot_check(tmp_path, name):
    released = FIXTURES / name
    result = varprep.verify(varprep.join([f"{released}@1", f"{released}@1:"], output=tmp_path / "joined"), workers=1)
    assert result["problems"] == [] and "format 1 or 2" in result["unchecked"][0]


def test_a_split_after_a_run_keeps_its_validation_and_holds_out_nothing_it_trained(sources, tmp_path):
    main = run_of(varprep.split(sources / "web", validation=10), tmp_path / "main", epochs=0.9)
    held = varprep.split(sources / "grown", validation=30, seed=1, after=main, output=tmp_path / "held")
    assert len(table(held, "validation")) == 30
    assert trained(main, split="validation") <= trained(held, split="validation")
    assert not trained(held, split="validation") & trained(main)
    rest = run_of(sources / "grown", tmp_path / "rest", epochs=1, after=main)
    assert trained(rest, split="validation") == trained(main, split="validation")
    assert not trained(rest) & trained(main, split="validation")
    assert_sound(rest)


def test_verify_fails_a_run_that_ignored_its_history(sources, tmp_path):
    """The history of one run is swapped for other steps, with its checksum mended."""
    main = run_of(sources / "web", tmp_path / "main", epochs=1)
    for name, data in {"rows": sources / "web", "blend": varprep.mix([sources / "web"], after=f"{main}@50")}.items():
        rest = Path(run_of(data, tmp_path / name, epochs=1, after=f"{main}@50"))
        other = Path(run_of(sources / "web", tmp_path / f"{name}-other", epochs=1, after=f"{main}@50:100"))
        facts = manifest(rest)
        path, swapped = facts["history"][0]["trained"], (other / manifest(other)["history"][0]["trained"]).read_bytes()
        (rest / path).write_bytes(swapped)
        entry = next(entry for entry in facts["other_files"] if entry["path"] == path)
        entry.update(size=len(swapped), checksum=digests.of_bytes(swapped))
        (rest / "varprep.json").write_text(json.dumps(facts))
        joined = varprep.join([rest], output=tmp_path / f"{name}-joined")
        for folder in (rest, joined):
            (problem,) = varprep.verify(folder)["problems"]
            assert problem["check"] == "repeats" and "trained 2 times" in problem["message"]


@pytest.mark.parametrize("is_after", [False, True])
def test_max_passes_names_a_long_blend_that_fits(sources, tmp_path, is_after):
    both = [sources / "web", sources / "math"]
    after = [run_of(varprep.mix(both), tmp_path / "main", epochs=1)] * is_after
    options = {"weights": [1, 1], "max_passes": 2, "after": after, "output": tmp_path / "blend"}
    for tokens in (None, "1T"):
        with pytest.raises(varprep.VarprepError, match=r"math would be .* --max-passes is 2\b.*--tokens \d+") as caught:
            varprep.mix(both, tokens=tokens, **options)
    blend = varprep.mix(both, tokens=int(str(caught.value).split("--tokens ")[1].split(",")[0]), **options)
    math = trained(sources / "math")
    assert 0.9 < sum(trained(blend)[token] for token in math) / len(math) / (2 - is_after) <= 1


def seen(counts, source):
    times = Counter(min(counts[token], 3) for token in trained(source))
    return pytest.approx({name: times[n] / times.total() for n, name in enumerate(["never", "once", "twice", "more"])})


@pytest.mark.parametrize("epochs", [0.4, 1, 2.3])
def test_stats_gives_how_often_each_token_is_seen(sources, tmp_path, epochs, caplog):
    both = [sources / "web", sources / "math"]
    main = run_of(varprep.mix(both, weights=[1, 1], tokens=4500), tmp_path / "main", epochs=epochs)
    assert ("math is trained" in caplog.text) == (epochs > 2)
    later = run_of(varprep.mix(both, weights=[3, 1], tokens=2000, after=main), tmp_path / "later", 64, epochs=1)
    whole = varprep.join([main, later], output=tmp_path / "whole")
    for folder, counts in {main: trained(main), later: trained(whole), whole: trained(whole)}.items():
        assert [source["seen"] for source in varprep.stats(folder)["sources"]] == [seen(counts, each) for each in both]


def test_a_join_holds_the_chosen_steps_and_refuses_to_repeat_some(sources, tmp_path):
    main = run_of(varprep.split(sources / "web", validation=5), tmp_path / "main", epochs=1, batch_size=2)
    rows = table(main)
    skipped = varprep.join([f"{main}@10", f"{main}@12:"], output=tmp_path / "skipped")
    assert table(skipped) == pa.concat_tables([rows[:20], rows[24:]])
    assert table(skipped, "validation") == table(main, "validation")
    left = varprep.repeat_epochs(varprep.pack(sources / "web", seq_len=32), epochs=1, after=skipped)
    assert trained(left) == trained(main)  # the skipped steps are spent, so a new pass begins

    with pytest.raises(varprep.VarprepError, match=r"while others still wait.*--allow-repeats"):
        varprep.join([f"{main}@10", f"{main}@7:20"])
    again = varprep.join([f"{main}@10", f"{main}@7:20"], allow_repeats=True, output=tmp_path / "again")
    last = run_of(sources / "web", tmp_path / "last", steps=1, after=again)
    assert varprep.stats(last)["sources"][0]["seen"] == seen(trained(again) + trained(last), main)
    longer = varprep.join([again, last], output=tmp_path / "longer")
    assert any("--allow-repeats" in line for line in varprep.verify(longer)["unchecked"])
    for folder in (skipped, again, longer):
        assert_sound(folder)


def test_a_join_keeps_each_sources_validation_but_for_what_it_trains(sources, tmp_path, caplog):
    web, math = (run_of(varprep.split(sources / n, validation=5), tmp_path / n, epochs=1) for n in ("web", "math"))
    joined = varprep.join([web, math], output=tmp_path / "joined")
    assert trained(joined, split="validation") == trained(web, split="validation") + trained(math, split="validation")
    assert_sound(joined)
    everything = run_of(sources / "math", tmp_path / "all", epochs=1)
    leaking = varprep.join([everything, web, math], output=tmp_path / "leaking")
    assert trained(leaking, split="validation") == trained(web, split="validation")
    assert "another phase trains" in caplog.text
    assert_sound(leaking)


@pytest.mark.parametrize("layout", ["rendered", "indexed", "linked"])
def test_every_reader_follows_phases_of_other_widths_and_step_sizes(sources, tmp_path, layout):
    web = varprep.convert(sources / "web", layout="indexed", output=tmp_path / "web")
    written = {"layout": layout, "shard_size": "2kB"}
    main = run_of(web, tmp_path / "main", 16, steps=9, batch_size=3, world_size=2, **written)
    blend = varprep.mix([web], after=main)
    long = run_of(blend, tmp_path / "long", 64, steps=5, batch_size=1, world_size=2, grad_accum=2, **written)
    run = varprep.join([f"{main}@7", long], output=tmp_path / "run", **written)
    assert_sound(run)
    assert not varprep.verify(run, batch_size=3)["ok"] and varprep.verify(run, world_size=2, steps=12)["ok"]

    def batches(folder, **options):
        return [batch["input_ids"].tolist() for batch in varprep.open(folder).batches(**options)]

    assert batches(run, rank=1) == batches(main, rank=1)[:7] + batches(long, rank=1)
    assert batches(run, rank=3, start_step=8, world_size=4) == batches(long, rank=3, start_step=1, world_size=4)
    with pytest.raises(varprep.UsageError, match=r"does not divide the step of phase .*main@7"):
        batches(run, world_size=4)

    figures = varprep.stats(run)
    assert [(p["first_step"], p["steps"], p["seq_len"]) for p in figures["phases"]] == [(0, 7, 16), (7, 5, 64)]
    assert (figures["steps"], figures["world_size"], figures["batch_size"]) == (12, 2, None)
    assert "<h2>Phases</h2>" in varprep.report(run)

    listed = json.loads(varprep.show(run, step=8, json=True))
    assert (listed["step"], listed["logged_step"], listed["phase"]) == (8, 9, "long")
    records = [json.loads(line)["input_ids"] for line in (sources / "web.jsonl").read_text().splitlines()]
    for rank in (0, 1):
        own = [piece for piece in listed["pieces"] if piece["rank"] == rank]
        ids = [token for p in own for token in records[p["line"] - 1][p["offset"] :][: p["tokens"]]]
        assert ids == [t for batch in batches(run, rank=rank, start_step=8)[:2] for t in batch[0] if t != PAD]
    assert listed["sources"][0]["tokens"] == trained(long, 4, 8).total()
    text = varprep.show(run, step=8, brief=True)
    assert text.startswith("step 8, which a trainer that counts from 1 logs as step 9")
    assert text.count("web.jsonl") >= len(listed["pieces"])


@pytest.mark.parametrize(
    ("target", "other", "message"),
    [
        ("trl", {"batch_size": 2}, "trl can't change the size of a step"),
        ("llama-factory", {"seq_len": 64}, "llama-factory can't change the width"),
        ("hf", {"target": "trl"}, "with another --target"),
    ],
)
def test_a_target_that_cannot_follow_the_phases_refuses_them(sources, target, other, message):
    def run(seq_len=32, target=target, batch_size=1):
        rows = varprep.pack(sources / "web", seq_len=seq_len, target=target)
        return varprep.repeat_epochs(rows, steps=3, batch_size=batch_size)

    with pytest.raises(varprep.UsageError, match=message):
        varprep.join([run(), run(**other)])


def test_a_cut_after_mix_moves_no_share(sources):
    rows = varprep.pack(varprep.mix([sources / "web", sources / "math"], weights=[1, 1]), seq_len=9, overflow="drop")
    web, math = (source["tokens"] for source in varprep.stats(rows)["sources"])
    assert abs(web - math) <= 9
