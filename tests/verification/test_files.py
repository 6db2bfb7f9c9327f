"""Damage to the files themselves, and to those through which `datasets` opens the folder."""

import json
import random
import shutil

import pytest

import varprep
from tests import samples

TEXT = samples.texts(60, 12)
PACK = ("pack", {"seq_len": 32})


@pytest.fixture
def copy(build):
    return build(TEXT, PACK, shard_size=2000)


def test_a_flipped_byte_names_its_shard_and_row(copy):
    path = copy.folder / copy.shard(1)
    data = bytearray(path.read_bytes())
    data[data.index(b"".join(token.to_bytes(4, "little") for token in copy.rows(1)[2]["input_ids"])) + 4] ^= 1
    path.write_bytes(data)
    assert copy.place() == ("checksum", 1, 2)


@pytest.mark.parametrize("part", ["data", "provenance"])
@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_a_flip_of_any_byte_is_a_finding_and_never_a_crash(build, part, compression):
    copy = build(samples.chats(5, 3), compression=compression)
    path, rng = copy.folder / copy.shard(part=part), random.Random(0)
    good = path.read_bytes()
    for place in rng.sample(range(len(good)), 40):
        path.write_bytes(good[:place] + bytes([good[place] ^ 1 << rng.randrange(8)]) + good[place + 1 :])
        assert copy.place()[:2] == ("checksum", 0)


@pytest.mark.parametrize("part", ["data", "provenance"])
@pytest.mark.parametrize("share", [0, 0.1, 0.8])
def test_a_cut_shard_is_found_even_with_its_checksum_made_right(copy, part, share):
    path = copy.folder / copy.shard(2, part=part)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert copy.place()[:2] == ("checksum", 2)
    copy.reseal()
    assert copy.place()[1:] == (2, 0)


def test_a_shard_that_lost_its_last_row_is_found(copy):
    last = copy.pieces(1)[-1]["row"]
    copy.edit(list.pop, 1)
    assert copy.place()[:2] == ("provenance", 1)
    copy.edit(lambda pieces: [pieces.remove(p) for p in list(pieces) if p["row"] == last], 1, part="provenance")
    assert copy.place() == ("shape", 1, len(copy.rows(1)))


@pytest.mark.parametrize("part", ["data", "provenance"])
def test_a_missing_shard_is_named(copy, part):
    (copy.folder / copy.shard(1, part=part)).unlink()
    assert copy.place() == ("files", 1, None)


def test_a_shard_that_the_manifest_forgot_too_breaks_the_ledger(copy):
    (copy.folder / copy.shard(-1)).unlink()
    copy.declare(lambda manifest: manifest["splits"]["train"]["shards"].pop())
    copy.reseal()
    assert copy.problem()["check"] == "ledger"


@pytest.mark.parametrize("name", ["train/data-00009-of-00010.arrow", "state.json"])
def test_a_stray_file_that_a_loader_would_read_fails(copy, name):
    shutil.copy(copy.folder / copy.shard(), copy.folder / name)
    assert copy.problem()["message"].startswith(name)


def test_the_cache_that_datasets_leaves_behind_is_no_fault(copy):
    shutil.copy(copy.folder / copy.shard(), copy.folder / "train/cache-0123456789abcdef.arrow")
    assert copy.verify()["ok"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("train/state.json", "data-00001", "data-00000"),
        ("train/state.json", '"_format_columns": null', '"_format_columns": ["input_ids"]'),
        ("dataset_dict.json", "train", "test"),
        ("README.md", "data-*", "data-00000*"),
        ("README.md", "varprep dataset ", "stale # "),
        ("README.md", "configs:", "[configs:"),
        ("train/dataset_info.json", "{", "["),
    ],
)
def test_a_loader_file_must_describe_these_shards(copy, name, old, new):
    path = copy.folder / name
    path.write_text(path.read_text().replace(old, new))
    assert copy.problem()["check"] == "checksum"
    copy.checksum()
    assert copy.problem()["message"].startswith(f"{name} doesn't describe")


def test_a_missing_loader_file_fails(copy):
    (copy.folder / "train/state.json").unlink()
    assert copy.problem()["message"] == "train/state.json is missing."


def test_the_size_of_the_vocabulary_is_not_taken_on_trust(copy):
    copy.declare(lambda manifest: manifest["tokenizer"].update(vocab_size=1000))
    assert copy.problem()["check"] == "tokenizer"


def test_a_damaged_manifest_is_a_finding(copy):
    (copy.folder / "varprep.json").write_text("{")
    assert copy.problem()["check"] == "manifest"


@pytest.mark.parametrize("role", ["bos", "eos", "pad"])
def test_a_special_id_is_not_taken_on_trust(copy, role):
    copy.declare(lambda manifest: manifest["tokenizer"].update({f"{role}_id": 9}))
    assert any(f"the manifest's {role}_id is 9" in problem["message"] for problem in copy.verify()["problems"])


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(kind="poems"),
        lambda manifest: manifest["rows"].update(target="nobody"),
        lambda manifest: manifest["rows"].update(width=7),
        lambda manifest: manifest["stages"][0].update(name="fold"),
    ],
)
def test_a_value_that_means_nothing_is_a_damaged_manifest_to_every_command(copy, change):
    copy.declare(change)
    assert copy.problem()["check"] == "manifest"
    for command in (varprep.stats, varprep.show, varprep.report):
        with pytest.raises(varprep.VarprepError, match="manifest is damaged"):
            command(copy.folder)


def test_no_wrong_number_in_the_manifest_is_a_crash(build):
    copy = build(TEXT[:12], ("split", {"validation": 2}), PACK, ("repeat_epochs", {"epochs": 2}))
    good = json.dumps(copy.manifest)

    def numbers(value, path=()):
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from () if key in ("options", "other_files", "validation") else numbers(item, (*path, key))
        elif type(value) is int:
            yield path

    unnoticed = set()
    for *parents, key in numbers(json.loads(good)):
        for wrong in (-1, 10**11):
            holder = manifest = json.loads(good)
            for parent in parents:
                holder = holder[parent]
            holder[key] = wrong
            (copy.folder / "varprep.json").write_text(json.dumps(manifest))
            unnoticed |= {"split" if "split" in parents else key} if copy.verify()["ok"] else set()
    assert unnoticed <= {
        "format_version",
        "sequence_parallel",
        "lower_bound",
        "passes",
        "split",
        "size",
        "lines",
        "trained",
    }


def test_what_is_no_dataset_is_an_error(tmp_path):
    with pytest.raises(varprep.VarprepError, match="not a varprep dataset"):
        varprep.verify(tmp_path)


def test_a_dataset_at_a_url_is_checked_alike(build, tmp_path):
    copy = build(samples.texts(20, 90), PACK, shard_size=4000)
    url, scratch = f"file://{copy.folder}", tmp_path / "scratch"
    assert varprep.verify(url, temp_dir=scratch) == copy.verify()
    copy.set(1, 3, number=2, input_ids=5, labels=5)
    assert varprep.verify(url, temp_dir=f"file://{scratch}")["problems"] == copy.verify()["problems"] != []
    assert not list(scratch.iterdir())


def test_a_cluster_gives_the_same_result(build, tmp_path):
    distributed = pytest.importorskip("distributed")
    copy = build(samples.texts(20, 90), PACK, shard_size=4000, compression="zstd")
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **loopback) as cluster:
        found = copy.verify(source="all", scheduler=cluster.scheduler_address, temp_dir=tmp_path / "shared")
    assert found["ok"] and found == copy.verify(source="all")
