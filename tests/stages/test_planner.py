"""What every run promises, however it was asked for. The oracle counts each token of each record in plain Python."""

import collections
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import varprep
from tests import samples
from tests.samples import manifest, provenance, shard_bytes, tiny_tokenizer, write_jsonl
from varprep.errors import VarprepError
from varprep.transforms.planner.drawer import Drawer

JOB = {"workers": 1, "quiet": True}
KINDS = {
    "short": lambda seed: samples.texts(150, most=20, seed=seed),
    "few": lambda seed: samples.texts(9, most=30, seed=seed),
    "books": lambda seed: [{"text": samples.sentence(random.Random(seed + n), 900)} for n in range(3)],
    "chats": lambda seed: samples.chats(40, most=14, seed=seed),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """A dataset of each kind, in which no two records are equal, and `half`, which has half of `short`.

    `again` has them all once more, tokenized with an option that changes no id.
    """
    folder, records = tmp_path_factory.mktemp("stores"), {}
    for seed, (name, make) in enumerate(KINDS.items()):
        distinct = {json.dumps(record.get("text") or record["messages"]): record for record in make(100 * seed)}
        records[name] = list(distinct.values())
    options = {"tokenizer": tiny_tokenizer(), "layout": "indexed", **JOB}
    for name, own in (records | {"half": records["short"][::2]}).items():
        path = write_jsonl(folder / f"{name}.jsonl", own)
        varprep.tokenize(path, output=folder / name, **options)
        varprep.tokenize(path, output=folder / "again" / name, on_bad_record="skip", special_tokens="text", **options)
    return folder


def pieces_of(folder, split="train"):
    """The stored pieces, each with the name of its source."""
    names = [Path(source["name"]).name for source in manifest(folder)["sources"]]
    path = Path(folder, ".provenance", split)
    if not path.exists():
        return []
    return [piece | {"name": names[piece["source"]]} for piece in provenance(folder, split).to_pylist()]


def tokens_of(piece):
    """A text's tokens by their place. A chat is one thing, however it is cut."""
    if piece.get("plain", 1):
        *bos, last = piece["segments"] or [{"gap": 0, "length": piece["length"]}]
        return [(piece["hash"], piece["offset"] + len(bos) + last["gap"] + n) for n in range(last["length"])]
    return [(piece["hash"], -1)]


def assert_no_token_waits(pool, taken, earlier=()):
    """`pool` is all pieces after the cuts. A token between two that are ahead of it can't be trained alone."""
    times = collections.Counter(token for piece in (*earlier, *taken) for token in tokens_of(piece))
    for name in {piece["name"] for piece in taken}:
        most = max(times[token] for piece in taken if piece["name"] == name for token in tokens_of(piece))
        for piece in (piece for piece in pool if piece["name"] == name):
            behind = [times[token] < most - 1 for token in tokens_of(piece)]
            assert not (behind == [True] or any(map(min, behind, behind[1:]))), (name, piece["line"], most)


def assert_passes_follow(taken, earlier, window):
    """At most `window` tokens lie between the start of a source's pass and the end of the one before it."""
    times = collections.Counter(token for piece in earlier for token in tokens_of(piece))
    firsts, lasts, place = {}, {}, 0
    for piece in taken:
        times.update(tokens_of(piece))
        if len(tokens_of(piece)) > 1 or not piece.get("plain", 1):
            key = piece["name"], max(times[token] for token in tokens_of(piece))
            firsts.setdefault(key, place + piece["length"])
            lasts[key] = place
        place += piece["length"]
    for (name, number), last in lasts.items():
        assert last - firsts.get((name, number + 1), last) <= window, (name, number)


def assert_shares(taken, weights, row, by="tokens"):
    held = collections.Counter()
    for piece in taken:
        held[piece["name"]] += piece["length" if by == "tokens" else "trained"]
    for name, weight in weights.items():
        assert abs(held[name] - held.total() * weight / sum(weights.values())) <= max(row, 0.005 * held.total()), name


def flags(options):
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())


@st.composite
def requests(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    names = draw(st.lists(st.sampled_from([*KINDS, "half"]), min_size=1, max_size=4, unique=True))
    if "half" in names and "short" not in names:
        names.append("short")
    weights = dict.fromkeys(names)
    if is_weighted := one_of(True, True, True, False):
        weights = {name: one_of(1, 1, 2, 9, 0.05, 0) for name in names} | {names[0]: 1}
    strategy = one_of("best", "best", "ordered", None, "best" if "chats" in names else "concat")
    rows = {"seq_len": one_of(24, 50, 128)} | one_of({}, {}, {"overflow": "truncate"})
    length = one_of({"steps": 3}, {"steps": 40}, {"steps": 150}, {"tokens": 3000}, {"epochs": 1}, {"epochs": 1.5})
    mix = {"by": one_of("tokens", "trained-tokens")} if is_weighted else {}
    if is_weighted and ("epochs" in length or one_of(True, False)):
        mix["tokens"] = one_of(1500, 7000)
    return {
        "weights": weights,
        "mix": mix,
        "rows": ("pack", rows | {"strategy": strategy}) if strategy else ("pad", rows),
        "run": length | {"batch_size": one_of(1, 4), "seed": one_of(0, 1, 2, 3)},
        "split": one_of(True, False),
        "sort": is_weighted and one_of(False, False, False, True),
        "takes_after": one_of("mix", "mix", "repeat-epochs"),
        "folder": one_of(".", "again"),
    }


def request_of(weights, strategy="best", split=False, sort=False, takes_after="mix", folder=".", **length):
    rows, run = ("pack", {"seq_len": 50, "strategy": strategy}), {"batch_size": 1, "seed": 0} | length
    others = {"split": split, "sort": sort, "takes_after": takes_after, "folder": folder}
    return {"weights": weights, "mix": {}, "rows": rows, "run": run} | others


def stages_of(request, after):
    """Each stage's name and options."""
    stages = [("mix", request["mix"])]
    if request["split"]:
        stages.append(("split", {"validation": 4}))
    if request["sort"]:
        stages.append(("sort", {"by": "length"}))
    stages += [request["rows"], ("repeat-epochs", request["run"])]
    return [(name, own | {"after": after} if after and name == request["takes_after"] else own) for name, own in stages]


def is_weighted(request):
    return None not in request["weights"].values()


def by_python(stores, request, output, after=None):
    data = [stores / request["folder"] / name for name in request["weights"]]
    for name, options in stages_of(request, after):
        if name == "mix" and is_weighted(request):
            options = options | {"weights": list(request["weights"].values())}
        written = {"output": output} if name == "repeat-epochs" else {}
        data = getattr(varprep, name.replace("-", "_"))(data, **options, **written, **JOB)
    return data


def by_recipe(stores, request, output, after=None, *, phased=False):
    inputs = [{"name": name, "dataset": str(stores / request["folder"] / name)} for name in request["weights"]]
    if is_weighted(request):
        inputs = [entry | {"weight": request["weights"][entry["name"]]} for entry in inputs]
    recipe = {"inputs": inputs, "output": str(output), **JOB}
    if phased:
        (_, mix), *stages, (stage, rows), (_, run) = stages_of(request, None)
        recipe |= {"phases": [mix | rows | run | {"pad": stage == "pad"}], "after": after}
    else:
        stages = stages_of(request, after)
    Path(f"{output}.yaml").write_text(json.dumps(recipe | {"stages": [{name: own} for name, own in stages]}))
    return varprep.run(f"{output}.yaml", no_cache=True)


def by_pipe(stores, request, output, after=None):
    commands = [f"{sys.executable} -m varprep {name} -q {flags(own)}" for name, own in stages_of(request, after)]
    commands[0] += f" {' '.join(request['weights'])}"
    if is_weighted(request):
        commands[0] += f" --weights {','.join(map(str, request['weights'].values()))}"
    line = f"{' | '.join(commands)} -o {output}"
    subprocess.run(
        ["bash", "-o", "pipefail", "-c", line], cwd=stores / request["folder"], check=True, capture_output=True
    )
    return output


def check_run(stores, request, run, folder, earlier=()):
    """The oracle's pool is each store cut by itself, with no planner involved."""
    rows, asked = request["rows"][1], request["run"]
    taken, held = pieces_of(run), {piece["hash"] for piece in pieces_of(run, "validation")}
    pool = []
    for name in request["weights"]:
        is_concat = rows.get("strategy") == "concat" and "overflow" not in rows
        cut = {"seq_len": 1000} if is_concat else {key: rows[key] for key in ("seq_len", "overflow") if key in rows}
        varprep.pad(stores / name, **cut, output=folder / "cut", overwrite=True, layout="linked", **JOB)
        pool += [piece | {"name": name} for piece in pieces_of(folder / "cut") if piece["hash"] not in held]
    assert not held & {piece["hash"] for piece in (*taken, *earlier)}
    apart = [piece for piece in taken if "half" not in request["weights"] or piece["name"] not in ("half", "short")]
    # Without weights, each whole epoch holds an example once for each source that has it.
    is_short = not earlier and sum(p["length"] for p in taken) < sum(p["length"] for p in pool)
    is_by_content = is_weighted(request) or (is_short and rows.get("strategy") != "ordered")
    assert_no_token_waits(pool, taken if is_by_content else apart, earlier)
    if not request["sort"]:
        window = 64 if rows.get("strategy") == "ordered" else 32  # rows
        assert_passes_follow(apart, earlier, window * rows["seq_len"])
    if is_weighted(request):
        assert_shares(taken, request["weights"], rows["seq_len"], request["mix"].get("by", "tokens"))
    assert varprep.verify(run, source="all", workers=1)["problems"] == []
    figures = varprep.stats(run)
    assert figures["steps"] == asked.get("steps", figures["steps"]) and figures["tokens"] >= asked.get("tokens", 0)
    for source in figures["sources"]:
        own = [piece for piece in taken if piece["name"] == Path(source["name"]).name]
        assert source["ledger"]["stored"]["trained"] == sum(piece["trained"] for piece in own)


def is_fair_refusal(error):
    """`split` may take all three books, and a small source may not fill a step."""
    causes = ("has nothing left", "leaves none", "one step takes", "no untrained example")
    return any(cause in str(error) for cause in causes)


BOTH = {"short": 1, "few": 1}


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate])
@given(first=requests(), second=requests(), step=st.floats(0.01, 1), pipe=st.integers(0, 9))
@example(request_of(BOTH, "concat", sort=True, steps=41), request_of(BOTH, folder="again", steps=150), 0.5, 0)
@example(request_of(BOTH, epochs=1), request_of(BOTH, split=True, takes_after="repeat-epochs", epochs=2), 1, 0)
@example(request_of({"short": None, "half": None}, steps=20), request_of({"books": 1}, "concat", steps=150), 1, 1)
def test_a_run_and_its_continuation_keep_their_promises_however_they_are_asked_for(
    stores, tmp_path_factory, first, second, step, pipe
):
    folder, after, earlier, names = tmp_path_factory.mktemp("runs"), None, [], []
    for label, request in (("first", first), ("second", second)):
        try:
            run = by_python(stores, request, folder / label, after)
        except VarprepError as error:
            assert is_fair_refusal(error)
            return
        check_run(stores, request, run, folder, earlier)
        others, is_late = [], after and request["takes_after"] != "mix"
        if not (is_late and request["split"]):  # a recipe gives its `after` to `split` too
            others.append(by_recipe(stores, request, folder / f"{label}-recipe", after))
        if not (is_late or "tokens" in request["mix"] or "epochs" in request["run"] or request["run"]["seed"]):
            others.append(by_recipe(stores, request, folder / f"{label}-phases", after, phased=True))
        if pipe == 1:
            others.append(by_pipe(stores, request, folder / f"{label}-pipe", after))
        assert all(shard_bytes(other) == shard_bytes(run) for other in others)
        own = [Path(source["name"]).name for source in manifest(run)["sources"]]
        assert own[: len(names)] == names and sorted(own) == sorted({*names, *request["weights"]})
        steps = int(np.ceil(step * manifest(run)["run"]["steps"]))
        earlier = [piece for piece in pieces_of(run) if piece["row"] < steps * request["run"]["batch_size"]]
        names, previous, after = own, after, f"{folder / label}@{steps}"

    whole = varprep.join([previous, str(folder / "second")], output=folder / "whole", **JOB)
    assert varprep.verify(whole, source="all", workers=1)["problems"] == []
    assert [Path(source["name"]).name for source in manifest(whole)["sources"]] == names
    records = sum(manifest(stores / name)["splits"]["train"]["ledger"]["records"] for name in names)
    assert manifest(whole)["splits"]["train"]["ledger"]["records"] == records


@pytest.fixture
def recipe(stores, tmp_path):
    def run(name="out", options=None, **keys):
        keys.setdefault("inputs", [{"name": kind, "dataset": str(stores / kind)} for kind in KINDS])
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"output": name, "workers": 1} | keys))
        return varprep.run(tmp_path / f"{name}.yaml", no_cache=True, **options or {})

    return run


def tokens_by_source(dataset):
    return {Path(source["name"]).name: source["tokens"] for source in varprep.stats(dataset)["sources"]}


def assert_sound(dataset):
    assert varprep.verify(dataset, source="all", workers=1)["problems"] == []


def test_a_tiny_weight_costs_a_short_run_nothing_and_a_saved_blend_is_refused_at_once(stores, tmp_path):
    blend = varprep.mix([stores / "few", stores / "short"], weights=[1, 1e-7])
    run = varprep.repeat_epochs(varprep.pack(blend, seq_len=32), steps=4)
    assert tokens_by_source(run)["short"] == 0
    with pytest.raises(VarprepError, match=r"few about .* times, and the limit is 10,000"):
        blend.save(tmp_path / "blend")


def test_a_saved_blend_cuts_a_long_text_to_give_it_its_share(stores, tmp_path):
    blend = varprep.mix([stores / "short", stores / "books"], weights=[9, 1], tokens=1500, output=tmp_path / "blend")
    assert tokens_by_source(blend) == pytest.approx({"short": 1350, "books": 150}, abs=7)
    assert_sound(blend)


@pytest.mark.parametrize("layout", ["rendered", "indexed"])
def test_a_blend_that_was_saved_whole_gives_the_run_of_the_pipe(stores, tmp_path, layout):
    blend = varprep.mix([stores / "short", stores / "few", stores / "chats"], weights=[2, 1, 1])
    rows = varprep.pack(
        blend.save(tmp_path / "blend", layout=layout), seq_len=24, output=tmp_path / "rows", layout=layout
    )
    saved = varprep.repeat_epochs(rows, steps=30, output=tmp_path / "saved")
    direct = varprep.repeat_epochs(varprep.pack(blend, seq_len=24), steps=30, output=tmp_path / "direct")
    assert shard_bytes(saved) == shard_bytes(direct)
    assert_sound(rows)


def test_many_small_sources_share_a_run_that_has_less_than_a_row_for_each():
    records = [record | {"of": "big" if n < 400 else f"s{n % 100}"} for n, record in enumerate(samples.texts(700))]
    store = varprep.tokenize(records, tokenizer=tiny_tokenizer(), source_column="of")
    weights = {"big": 1, "small": {"weight": 1, "of": [f"s{n}" for n in range(100)]}}
    figures = varprep.stats(
        varprep.repeat_epochs(varprep.pad(varprep.mix([store], weights=weights), seq_len=64), steps=40)
    )
    (group,) = figures["groups"]
    assert len(group["sources"]) == 100 and group["tokens"] == pytest.approx(figures["tokens"] / 2, abs=64)


def test_a_run_of_part_of_an_epoch_takes_unweighted_sources_by_their_size(stores):
    rows = varprep.pack(varprep.mix([stores / "short", stores / "books"]), seq_len=32)
    sizes = tokens_by_source(rows)
    for seed in range(5):
        run = varprep.repeat_epochs(rows, epochs=0.3, seed=seed)
        held = tokens_by_source(run)
        assert held["books"] == pytest.approx(sum(held.values()) * sizes["books"] / sum(sizes.values()), abs=32)
        assert_sound(run)


def test_groups_passes_and_a_weight_of_0(stores, recipe):
    weights = {"text": {"weight": 3, "of": {"short": 3, "books": 1}}, "few": {"passes": 2}, "chats": 1}
    out = recipe(
        phases=[{"name": "m", "weights": weights, "seq-len": 64, "steps": 60}], stages=[{"split": {"validation": 20}}]
    )
    figures, held = varprep.stats(out), tokens_by_source(out)
    rest = figures["tokens"] - held["few"]
    assert [held[name] for name in ("short", "books", "chats")] == pytest.approx(
        [rest * 9 / 16, rest * 3 / 16, rest / 4], abs=64
    )
    assert (
        figures["sources"][1]["seen"]["twice"] == 1 and figures["groups"][0]["tokens"] == held["short"] + held["books"]
    )
    changes = {"phases.m.weights": "{short: 1, books: 1}"}
    ablated = recipe(
        "ablated",
        {"set": changes},
        phases=[{"name": "m", "seq-len": 64, "steps": 9}],
        stages=[{"split": {"validation": 20}}],
    )
    assert tokens_by_source(ablated)["chats"] == 0
    assert shard_bytes(Path(ablated) / "validation") == shard_bytes(Path(out) / "validation")


@pytest.mark.parametrize("written", ["few=1,short=0.5x", "{few: 1, short: {passes: 0.5}}", "1,0.5x"])
def test_weights_may_be_typed_in_several_ways(stores, tmp_path, monkeypatch, written):
    monkeypatch.chdir(stores)
    whole = tokens_by_source(stores / "short")["short.jsonl"]
    assert tokens_by_source(varprep.mix(["few", "short"], weights=written))["short"] == pytest.approx(whole / 2, abs=20)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("few=1", "leave out short"),
        ("few=1,shrot=1", "Did you mean short"),
        ("0,0", "every weight is 0"),
        ("1,-1", "a number from 1e-18 to 1e18"),
        ("1e308,1e308", "a number from 1e-18 to 1e18"),
        ("1e-320,1", "a number from 1e-18 to 1e18"),
        ("few=1,few=2", "one weight for few"),
        ("few=1,2", "a name with every weight"),
        ("{all: {of: [few, short]}}", "beside `of` in the group all"),
        ("{few: 1, all: {weight: 1, of: [few, short]}}", "name few twice"),
        ("{all: {weight: 1, of: {few: 2x, short: 1}}}", "passes for a whole group"),
    ],
)
def test_wrong_weights_are_refused(stores, monkeypatch, weights, message):
    monkeypatch.chdir(stores)
    with pytest.raises(varprep.UsageError, match=message):
        varprep.mix(["few", "short"], weights=weights)


def test_an_input_is_set_by_its_name(stores, recipe):
    inputs = [{"name": name, "dataset": str(stores / name), "weight": 1} for name in ("short", "books")]
    stages = [{"pack": {"seq-len": 32}}, {"repeat-epochs": {"steps": 40}}]
    held = tokens_by_source(recipe(options={"set": ["inputs.books.weight=3"]}, inputs=inputs, stages=stages))
    assert held["books"] == pytest.approx(3 * held["short"], abs=4 * 32)


@pytest.mark.parametrize("where", ["set", "top"])
def test_one_after_reaches_split_and_every_phase(recipe, tmp_path, where):
    keys = {"stages": [{"split": {"validation": 30}}], "seq-len": 64, "phases": [{"steps": 8}, {"steps": 6}]}
    first, after = recipe("first", **keys), f"{tmp_path}/first@10"
    keys["stages"] = [{"split": {"validation": 40, "seed": 1}}]
    rest = recipe("rest", {"set": {"after": after}}, **keys) if where == "set" else recipe("rest", after=after, **keys)
    trained = {token for piece in pieces_of(first) if piece["row"] < 10 for token in tokens_of(piece)}
    assert not trained & {
        token for split in ("train", "validation") for p in pieces_of(rest, split) for token in tokens_of(p)
    }
    assert {p["hash"] for p in pieces_of(first, "validation")} < {p["hash"] for p in pieces_of(rest, "validation")}
    assert_sound(rest)


def test_a_recipes_stages_see_all_inputs_and_its_accounts_count_each_record_once(recipe, tmp_path):
    records = [{"text": f"{record['text']} w{n}"} for n, record in enumerate(samples.texts(300))]
    inputs = [
        {"name": name, "path": str(write_jsonl(tmp_path / f"{name}.jsonl", own))}
        for name, own in (("a", records[:200]), ("b", records[100:]))
    ]
    phases = [{"epochs": 1, "stages": [{"filter": {"where": where}}]} for where in ("length < 20", "length >= 20")]
    phases[0] |= {"pad": True}
    phases[1] |= {"align": 4}
    stages = ["dedup", {"split": {"validation": 10}}]
    out = recipe(inputs=inputs, tokenizer=tiny_tokenizer(), stages=stages, phases=phases, **{"seq-len": 64})
    assert (
        len({p["hash"] for p in pieces_of(out)}) == len(pieces_of(out)) == 290
        and len(pieces_of(out, "validation")) == 10
    )
    ledger = varprep.stats(out)["splits"]["train"]["ledger"]
    assert (ledger["records"], ledger["removed"]["examples"], ledger["lost"]["tokens"]) == (400, 100, 0)
    result = varprep.verify(out, source="all", max_dropped=0, workers=1)
    assert result["problems"] == [] and result["source"]["files"] == 2
    starts = [np.flatnonzero(np.array(row) == 0) for row in samples.table(out)["position_ids"].to_pylist()]
    padded = varprep.stats(out)["phases"][0]["steps"]
    assert any(row[1] % 4 for row in starts[:padded]) and not any((row % 4).any() for row in starts[padded:])


def test_a_store_that_is_listed_twice_repeats_by_its_content(stores, recipe):
    long = {"name": "long", "dataset": str(stores / "short"), "stages": [{"filter": {"where": "length > 16"}}]}
    inputs = [{"name": "all", "dataset": str(stores / "short")}, long]
    whole = {"inputs": inputs, "seq-len": 32, "phases": [{"epochs": 1}]}
    figures = varprep.stats(recipe(**whole))
    assert figures["sources"][1]["seen"]["twice"] == 1 and figures["splits"]["train"]["ledger"]["records"] == len(
        pieces_of(stores / "short")
    )
    with pytest.raises(VarprepError, match=r"long would be trained 2\.000 times"):
        recipe("limited", **whole, **{"max-passes": 1})
    short = recipe("short", **whole | {"phases": [{"weights": {"all": 2, "long": 1}, "steps": 45}]})
    assert len({piece["hash"] for piece in pieces_of(short)}) == len(pieces_of(short))
    assert_sound(short)


def test_a_small_sources_losses_are_not_hidden_by_a_large_one(stores, caplog):
    large = varprep.tokenize(samples.texts(3000, most=20), tokenizer=tiny_tokenizer())
    rows = varprep.pack(varprep.mix([large, stores / "chats"], weights=[9, 1]), seq_len=24)
    run = varprep.repeat_epochs(rows, steps=50)
    assert "examples of chats were cut or dropped" in caplog.text
    assert [source["lost"] > 0.3 for source in varprep.stats(run)["sources"]] == [False, True]
    (problem,) = varprep.verify(run, max_cut=0.02)["problems"]
    assert " of chats were cut" in problem["message"]


def test_a_run_never_trains_its_validation(stores, tmp_path):
    records = samples.texts(40)
    valid = write_jsonl(tmp_path / "valid.jsonl", records[:5])
    examples = varprep.tokenize(
        write_jsonl(tmp_path / "in.jsonl", records), tokenizer=tiny_tokenizer(), validation_input=valid
    )
    run = varprep.repeat_epochs(varprep.pack(examples, seq_len=64), epochs=2, output=tmp_path / "run")
    assert {piece["line"] for piece in pieces_of(run)} == set(range(6, 41))
    assert_sound(run)


@pytest.mark.parametrize(("key", "value", "check"), [("share", 0.9, "shares"), ("size", 10**6, "repeats")])
def test_verify_fails_a_run_that_is_not_what_its_weights_and_sizes_allow(stores, tmp_path, key, value, check):
    blend = varprep.mix([stores / "few", stores / "short"], weights=[1, 1])
    run = varprep.repeat_epochs(varprep.pack(blend, seq_len=32), steps=40, output=tmp_path / "run")
    facts = manifest(run)
    facts["run"]["selection"]["draws"][0][key] = value
    Path(run, "varprep.json").write_text(json.dumps(facts))
    assert [problem["check"] for problem in varprep.verify(run)["problems"]] == [check]


@pytest.mark.parametrize("layout", ["rendered", "indexed", "linked"])
def test_datasets_mix_if_one_vocabulary_only_adds_tokens(tmp_path, layout):
    options = {"tokenizer": tiny_tokenizer(), "layout": "indexed"}
    text = varprep.tokenize(
        write_jsonl(tmp_path / "text.jsonl", samples.texts(30)), output=tmp_path / "text", **options
    )
    added = [f"<extra{number}>" for number in range(3)]
    chats = write_jsonl(tmp_path / "chats.jsonl", samples.chats(30))
    chats = varprep.tokenize(chats, chat_template="chatml", output=tmp_path / "chats", **options)
    main = varprep.repeat_epochs(varprep.pack(text, seq_len=64), epochs=0.5, output=tmp_path / "main", layout=layout)
    anneal = varprep.repeat_epochs(varprep.pack(varprep.mix([text, chats], after=main), seq_len=64), epochs=1)
    whole = varprep.join([main, anneal], output=tmp_path / "whole", layout=layout)
    assert manifest(whole)["tokenizer"] == manifest(chats)["tokenizer"] != manifest(text)["tokenizer"]
    assert_sound(whole)
    other = varprep.tokenize(samples.texts(3), tokenizer=tiny_tokenizer(), add_tokens=added)
    with pytest.raises(VarprepError, match=r"different added tokens|different tokenizers"):
        varprep.mix([chats, other])


def test_new_files_join_a_curated_store_of_several_sources(tmp_path, shell):
    records = [
        r | {"text": f"{r['text']} w{n}", "of": "ab"[n % 2] if n < 60 else "bc"[n % 2]}
        for n, r in enumerate(samples.texts(80))
    ]
    options = {"tokenizer": tiny_tokenizer(), "source_column": "of", "layout": "indexed"}
    old = varprep.tokenize(write_jsonl(tmp_path / "old.jsonl", records[:60] + records[:5]), **options)
    store = varprep.split(varprep.dedup(old), validation=6, output=tmp_path / "store", layout="indexed")
    new = varprep.tokenize(write_jsonl(tmp_path / "new.jsonl", records[40:]), **options)
    both = varprep.dedup(varprep.join([store, new]), output=tmp_path / "both")
    kept = [(p["file"], p["line"], p["name"]) for split in ("train", "validation") for p in pieces_of(both, split)]
    assert sorted(kept) == [(0, n + 1, records[n]["of"]) for n in range(60)] + [
        (1, n - 39, records[n]["of"]) for n in range(60, 80)
    ]
    assert_sound(both)


def test_a_record_with_no_source_is_a_bad_record(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "w1", "of": value} for value in ("a", " ", None, "b")])
    with pytest.raises(VarprepError, match=r"in\.jsonl line 2: of is empty"):
        varprep.tokenize(path, tokenizer=tiny_tokenizer(), source_column="of")
    with pytest.raises(VarprepError, match="--source-column nope: no such column"):
        varprep.tokenize(path, tokenizer=tiny_tokenizer(), source_column="nope")
    store = varprep.tokenize(path, tokenizer=tiny_tokenizer(), source_column="of", on_bad_record="skip")
    assert list(tokens_by_source(store)) == ["a", "b"]
    assert_sound(store)


@pytest.mark.parametrize("rows", ["best", "concat", "buckets"])
def test_passes_follow_one_another_while_the_rows_stay_full_and_the_shares_steady(stores, tmp_path, rows):
    blend = varprep.mix([stores / "short", stores / "books", stores / "few"], weights=[6, 3, 1])
    if rows == "buckets":
        run = varprep.repeat_epochs(varprep.pad(blend, seq_len=32), steps=600, batch_size=2, buckets=[12])
    else:
        run = varprep.repeat_epochs(varprep.pack(blend, seq_len=32, strategy=rows), steps=300, batch_size=2)
    taken = pieces_of(run.save(tmp_path / "run"))
    assert_passes_follow(taken, (), 32 * 32)
    assert rows == "buckets" or varprep.stats(run)["fill"] > 0.99
    for quarter in (1, 2, 3):
        begun = taken[: quarter * len(taken) // 4]
        assert_shares(begun, {"short": 6, "books": 3, "few": 1}, 0.05 * sum(piece["length"] for piece in begun))


@pytest.mark.parametrize("strategy", ["best", "ordered"])
def test_each_epoch_of_a_sorted_mixture_is_sorted(stores, tmp_path, strategy):
    blend = varprep.sort(varprep.mix([stores / "short", stores / "few"], weights=[9, 1]), by="length")
    run = varprep.repeat_epochs(varprep.pack(blend, seq_len=64, strategy=strategy), epochs=2, output=tmp_path / "run")
    lines = [piece["line"] for piece in pieces_of(run) if piece["name"] == "short"]
    assert len(set(lines[: len(lines) // 2])) > 0.9 * len(set(lines))


def test_sorted_text_for_a_trainer_that_takes_no_padding_leaves_only_what_would_come_last(stores):
    blend = varprep.sort(varprep.mix([stores / "short", stores / "few"], weights=[3, 1]), by="length")
    assert_sound(varprep.repeat_epochs(varprep.pack(blend, seq_len=50, target="nanotron"), epochs=2, remainder="drop"))


@pytest.mark.parametrize("weights", [[], [1, 1]])
@pytest.mark.parametrize("strategy", ["best", "concat"])
@pytest.mark.parametrize("epochs", [0.4, 1.2])
def test_one_store_twice_is_trained_and_counted_as_one(stores, tmp_path, weights, strategy, epochs):
    rows = varprep.pack(varprep.mix([stores / "short"] * 2, weights=weights), seq_len=32, strategy=strategy)
    run = varprep.repeat_epochs(rows, epochs=epochs, output=tmp_path / "run")
    pool, taken = pieces_of(stores / "short"), [piece | {"name": "short.jsonl"} for piece in pieces_of(run)]
    assert_no_token_waits(pool, taken)
    passes = sum(piece["length"] for piece in taken) / sum(piece["length"] for piece in pool)
    for source, stored in zip(varprep.stats(run)["sources"], manifest(run)["sources"], strict=True):
        assert source["passes"] == pytest.approx(passes) == stored["passes_in_all"]
        assert source["seen"]["never"] == pytest.approx(max(1 - passes, 0), abs=0.001)
    assert_sound(run)


def test_verify_fails_sources_that_repeat_each_other_while_tokens_wait(stores, monkeypatch):
    monkeypatch.setattr(Drawer, "_with_overlap", lambda self, sources, choose, *_: choose())
    rows = varprep.pack(varprep.mix([stores / "short", stores / "half"], weights=[2, 1]), seq_len=32)
    assert [problem["check"] for problem in varprep.verify(varprep.repeat_epochs(rows, steps=25))["problems"]] == [
        "repeats"
    ]


@pytest.mark.parametrize("rows", [varprep.pack, varprep.pad])
def test_max_passes_names_a_run_that_fits(stores, rows):
    fitted = rows(varprep.mix([stores / "short", stores / "books"], weights=[1, 1], max_passes=2), seq_len=32)
    with pytest.raises(VarprepError, match=r"repeat-epochs --steps \d+") as caught:
        varprep.repeat_epochs(fitted, tokens=9000, batch_size=8)
    run = varprep.repeat_epochs(fitted, steps=int(str(caught.value).split("--steps ")[1].split(",")[0]), batch_size=8)
    assert 1.8 < max(source["passes"] for source in varprep.stats(run)["sources"]) <= 2


def test_a_run_says_what_its_amounts_came_to(stores, tmp_path, caplog):
    caplog.set_level("INFO", "varprep")
    both = [stores / "short", stores / "chats"]
    varprep.repeat_epochs(varprep.pad(varprep.mix(both, weights=[3, 1], by="examples"), seq_len=99), steps=40)
    assert "short: 75.0% of the examples" in caplog.text
    varprep.repeat_epochs(varprep.pack(varprep.mix(both, weights="0.5x,2x"), seq_len=99), steps=4)
    assert "the amounts are all in passes" in caplog.text
    blend = varprep.mix(both, weights=[1, 1], tokens=400, output=tmp_path / "blend")
    run = varprep.repeat_epochs(varprep.pack(blend, seq_len=99), epochs=2, output=tmp_path / "run")
    seen = sum(piece["length"] for piece in pieces_of(blend) if piece["name"] == "short")
    never = 1 - seen / tokens_by_source(stores / "short")["short.jsonl"]
    assert varprep.stats(run)["sources"][0]["seen"]["never"] == pytest.approx(never)


def test_a_phases_losses_and_repeats_are_told_once_and_by_phase(stores, recipe):
    inputs = [{"name": name, "dataset": str(stores / name), "weight": 1} for name in ("books", "short")]
    phases = [{"name": "m", "steps": 9}, {"name": "n", "steps": 9, "stages": [{"truncate": {"max-length": 8}}]}]
    phases[1]["stages"][0]["truncate"]["overflow"] = "truncate"
    figures = recipe(options={"json": True}, inputs=inputs, phases=phases, **{"seq-len": 64})
    assert figures["sources"][0]["lost"] == figures["phases"][1]["source_lost"][0] > 0.9
    assert figures["phases"][0]["source_lost"] == [0, 0]
    said = [message["text"] for message in figures["messages"]]
    assert [line.split(" is trained")[0] for line in said if "times in all" in line] == ["what phase n keeps of books"]
    assert any(line.startswith("lost: ") and "books in n" in line for line in said)


def test_the_summary_of_many_sources_and_phases_fits_a_screen_and_json_has_it_all(tmp_path, shell):
    records = [record | {"of": f"s{number % 60}"} for number, record in enumerate(samples.texts(900))]
    write_jsonl(tmp_path / "in.jsonl", records)
    phases = [{"seq-len": 16 + number, "steps": 40, "overflow": "truncate"} for number in range(9)]
    recipe = {
        "inputs": "in.jsonl",
        "tokenizer": tiny_tokenizer(),
        "source-column": "of",
        "phases": phases,
        "output": "out",
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    done = shell("varprep run recipe.yaml --json")
    lines, figures = done.stderr.splitlines(), json.loads(done.stdout)
    assert len(lines) <= 26 and lines[-1].startswith("lost: ")
    assert len(figures["sources"]) == 60 and len(figures["phases"]) == 9 and len(figures["messages"]) > 50


def test_the_fill_of_pairs_for_trl_is_what_its_padding_leaves():
    pairs = varprep.tokenize(samples.pairs(20), tokenizer=tiny_tokenizer())
    trl, hf = (varprep.pad(pairs, seq_len=64, target=target) for target in ("trl", "hf"))
    assert varprep.stats(trl)["fill"] == varprep.stats(hf)["fill"] == varprep.verify(trl)["fill"] < 0.5


@pytest.mark.parametrize(("stage", "seed"), [("pad", 1), ("pad", 3), ("pack", 8)])
def test_many_sources_that_all_overlap_keep_their_shares_in_a_run_of_so_many_steps(tmp_path, stage, seed):
    rng, common = random.Random(seed), samples.texts(5, 30, 99)
    own = [samples.texts(20, 30, 100 * seed + number) + rng.sample(common, 1) for number in range(30)]
    records = [{"text": one["text"], "domain": f"d{number}"} for number, some in enumerate(own) for one in some]
    path = write_jsonl(tmp_path / "in.jsonl", records)
    examples = varprep.tokenize(path, tokenizer=tiny_tokenizer(), source_column="domain")
    blend = varprep.mix([examples], weights={f"d{number}": 1 + number % 5 for number in range(30)})
    run = varprep.repeat_epochs(getattr(varprep, stage)(blend, seq_len=40), steps=30, batch_size=4)
    assert varprep.verify(run.save(tmp_path / "run"))["problems"] == []


def test_verify_lets_a_source_train_a_shared_text_as_often_as_it_holds_it(tmp_path):
    common, records = samples.texts(10, 30, 99), []
    for number, copies in enumerate((1, 2, 8)):
        records += [{"text": one["text"], "d": f"d{number}"} for one in samples.texts(40, 30, number) + copies * common]
    path = write_jsonl(tmp_path / "in.jsonl", records)
    examples = varprep.tokenize(path, tokenizer=tiny_tokenizer(), source_column="d")
    rows = varprep.pack(varprep.mix([examples], weights={"d0": 1, "d1": 1, "d2": 2}), seq_len=40)
    assert (
        varprep.verify(varprep.repeat_epochs(rows, steps=60, batch_size=1, output=tmp_path / "run"))["problems"] == []
    )
