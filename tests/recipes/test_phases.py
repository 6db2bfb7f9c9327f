"""`phases:` in a recipe, and shares that hold after cuts."""

import json
import random
from collections import Counter

import pytest

import varprep
from tests.samples import WORDS, chats, provenance, table, texts, tiny_tokenizer, write_jsonl

INPUTS = [{"name": "web", "path": "web.jsonl"}, {"name": "math", "path": "math.jsonl"}]
PHASES = [
    {"name": "main", "weights": {"web": 9, "math": 1}, "seq-len": 32, "steps": 100, "batch-size": 4},
    {"name": "anneal", "weights": {"web": 3, "math": 1}, "seq-len": 128, "tokens": "9k", "batch-size": 2},
]


@pytest.fixture
def run(tmp_path):
    write_jsonl(tmp_path / "web.jsonl", [r for r in texts(1500) if r["text"].count(" ") > 3])
    write_jsonl(tmp_path / "math.jsonl", [r for r in texts(300, seed=1) if r["text"].count(" ") > 3])

    def run(name="out", options=None, **keys):
        recipe = {"tokenizer": tiny_tokenizer(), "inputs": INPUTS, "output": name} | keys
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe, indent=1))
        return varprep.run(tmp_path / "recipe.yaml", no_cache=True, **options or {})

    return run


def times_trained(*folders):
    """For each token, by its record and its place in that."""
    pieces = [piece for folder in folders for piece in provenance(folder).to_pylist()]
    return Counter((p["hash"], place) for p in pieces for place in range(p["offset"], p["offset"] + p["length"]))


def test_phases_have_their_lengths_and_shares_and_repeat_nothing(run):
    out = run(phases=PHASES)
    assert set(times_trained(out).values()) == {1}
    main, anneal = varprep.stats(out)["phases"]
    assert (main["name"], main["steps"], main["seq_len"], anneal["first_step"]) == ("main", 100, 32, 100)
    assert 9000 <= anneal["tokens"] < 9000 + 2 * 2 * 128
    for phase, share in ((main, 0.9), (anneal, 0.75)):
        assert phase["source_tokens"][0] / phase["tokens"] == pytest.approx(share, abs=0.005)
    assert varprep.verify(out, source="all")["ok"]


def test_changing_a_later_phase_leaves_the_earlier_rows(run):
    alone = run("alone", phases=PHASES[:1])
    changes = {"phases.anneal.steps": 7, "phases.1.seq-len": 64, "phases.anneal.weights.math": 5}
    for out in (run(phases=PHASES), run("changed", {"set": changes}, phases=PHASES)):
        assert table(out)[:400].to_pydict() == table(alone).to_pydict()
    assert varprep.stats(out)["steps"] == 107


def test_a_recipe_is_stale_once_a_phase_or_its_earlier_run_changes(run, tmp_path):
    first, later = run("first", phases=PHASES[:1]), {"phases": PHASES[1:], "after": "first@60"}
    out = run(**later)
    assert not times_trained(out).keys() & times_trained(varprep.join([f"{first.path}@60"], output=tmp_path / "60"))
    run(**later)
    with pytest.raises(varprep.VarprepError, match="other inputs or options"):
        run(**later | {"seed": 1})
    run("first", phases=PHASES[:1], seed=1, overwrite=True)
    with pytest.raises(varprep.VarprepError, match="other inputs or options"):
        run(**later)


def test_padded_phases_of_unrelated_inputs_and_epochs_after_them(run):
    phases = [{"weights": {"web": 1}, "steps": 500}, {"weights": {"math": 1}, "epochs": 0.5}, {"epochs": 1}]
    out = run(phases=phases, pad=True, seq_len=48, stages=[{"split": {"validation": 5}}])
    assert [source["seen"]["once"] for source in varprep.stats(out)["sources"]] == [1, 1]
    assert len(table(out, "validation")) == 5 and varprep.verify(out)["ok"]


@pytest.mark.parametrize("most", [10**6, 100])
def test_a_dry_run_counts_all_phases(run, monkeypatch, most):
    monkeypatch.setattr("varprep.recipes.estimate.MOST_EXAMPLES", most // 10)
    figures, built = run(options={"dry_run": True}, phases=PHASES), varprep.stats(run(phases=PHASES))
    assert figures["exact"] == (most > 100)
    for key in ("steps", "rows", "tokens"):
        assert figures[key] == pytest.approx(built[key], rel=0 if figures["exact"] else 0.1)
    passes = [source["epochs"] for source in built["sources"]]
    assert [source["passes"] for source in figures["sources"]] == pytest.approx(passes, rel=0.15)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": {"wbe": 1}}, r"line \d+: no input is named wbe. Did you mean web"),
        ({"weights": [1, 2, 3]}, "3 numbers for 2 datasets"),
        ({"weights": {"web": 0}}, "every weight is 0"),
        ({"epochs": 1}, "exactly one of"),
        ({"seq-length": 1}, "Did you mean seq-len"),
        ({"name": "main"}, "two phases are named main"),
        ({"pad": True, "strategy": "best"}, "is for packed rows"),
        ({"max-passes": 0.5}, "phase anneal: math would be trained"),
        ({"target": "trl"}, "another --target"),
    ],
)
def test_a_wrong_phase_is_refused(run, change, message):
    with pytest.raises(varprep.VarprepError, match=message):
        run(phases=[PHASES[0], PHASES[1] | change])


@pytest.mark.parametrize("by", ["tokens", "trained-tokens"])
@pytest.mark.parametrize(
    "stages",
    [
        [{"truncate": {"max-length": 24}}, {"pack": {"seq-len": 64}}],
        [{"split": {"validation": 0.1}}, {"pad": {"seq-len": 30, "overflow": "drop"}}],
    ],
)
def test_shares_hold_after_cuts_and_drops(run, tmp_path, stages, by):
    rng = random.Random(0)
    write_jsonl(tmp_path / "math.jsonl", [{"text": " ".join(rng.choices(WORDS, k=9))} for _ in range(500)])
    write_jsonl(tmp_path / "chats.jsonl", chats(500))
    inputs = [entry | {"weight": w} for entry, w in zip([*INPUTS, {"path": "chats.jsonl"}], (50, 30, 20), strict=True)]
    out = run(inputs=inputs, stages=[{"mix": {"by": by}}, *stages, {"repeat-epochs": {"epochs": 1}}])
    held = Counter()
    for piece in provenance(out).to_pylist():
        held[piece["source"]] += piece["length" if by == "tokens" else "trained"]
    assert [held[source] / held.total() for source in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=0.005)


def test_a_source_that_a_stage_has_emptied_is_named(run):
    with pytest.raises(varprep.VarprepError, match="math has nothing left"):
        run(inputs=[entry | {"weight": 1} for entry in INPUTS], stages=[{"filter": {"where": "source = 'web'"}}])
