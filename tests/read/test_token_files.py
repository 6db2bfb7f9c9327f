"""Files of token ids as inputs. tests/trainers/test_token_inputs.py has files that their makers' own code wrote."""

import gzip
import itertools
import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests.samples import BOS, EOS, IGNORE, chats, ids_of, provenance, shard_bytes, table, texts, tiny_tokenizer
from varprep.options.reading import ReadOptions
from varprep.read import IdRange, find_inputs, opening
from varprep.recipes import sampling

DOCUMENTS = [ids_of(record["text"]) for record in texts(40)]
IDS = list(itertools.chain(*DOCUMENTS))
MEGATRON_CODES = {"uint8": 1, "int32": 4, "int64": 5, "uint16": 8}


def write_flat(path, ids=IDS, dtype="uint16"):
    np.array(ids, dtype).tofile(path)
    return path


def write_megatron(path, documents=DOCUMENTS, dtype="uint16", longest=10**9):
    """A document is as many sequences as it takes."""
    sequences = [[ids[at : at + longest] for at in range(0, len(ids), longest)] for ids in documents]
    lengths = np.array([len(sequence) for some in sequences for sequence in some], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, sequences)], dtype="<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(firsts))
    Path(path).with_suffix(".idx").write_bytes(head + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    return write_flat(path, list(itertools.chain(*documents)), dtype)


def write_datatrove(path, documents=DOCUMENTS, dtype="uint16"):
    np.cumsum(list(map(len, documents)), dtype="<u8").tofile(f"{path}.index")
    return write_flat(path, list(itertools.chain(*documents)), dtype)


def write_olmo(path, documents=DOCUMENTS, dtype="uint16"):
    bounds = itertools.pairwise(itertools.accumulate(map(len, documents), initial=0))
    lines = "".join(f'{start},{end},"id,{start}",s3://somewhere,7\r\n' for start, end in bounds)
    Path(path).with_suffix(".csv.gz").write_bytes(gzip.compress(lines.encode()))
    return write_flat(path, list(itertools.chain(*documents)), dtype)


def write_llm_c(path, ids=IDS, dtype="uint16"):
    start = [20240520, 1] if dtype == "uint16" else [20240801, 7]
    Path(path).write_bytes(np.array([*start, len(ids), *[0] * 253], "<i4").tobytes() + np.array(ids, dtype).tobytes())
    return path


def write_numpy(path, ids=IDS, dtype="uint16"):
    np.save(path, np.array(ids, dtype))
    return path


def examples(*inputs, **options):
    dataset = varprep.tokenize(list(inputs), **{"tokenizer": tiny_tokenizer(), **options})
    return [row["input_ids"].tolist() for row in varprep.open(dataset)]


def fault(*inputs, **options):
    with pytest.raises(varprep.VarprepError) as raised:
        examples(*inputs, on_bad_record="skip", **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture(autouse=True)
def _small_blocks_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(opening, "_block_size", lambda size: 512)


@given(
    st.lists(st.lists(st.integers(20, 250), max_size=30).map(lambda ids: [*ids, EOS]), min_size=1, max_size=12),
    st.sampled_from(["megatron", "datatrove", "olmo", "flat", "llm.c", "numpy"]),
    st.sampled_from(["uint16", "int32"]),
    st.sampled_from([4, 8, 20, 64, 4096]),
    st.sampled_from([4, 12, 4096]),
)
def test_every_document_is_read_once_wherever_blocks_end(
    read_sources, tmp_path_factory, docs, form, dtype, block, ahead
):
    folder, ids = tmp_path_factory.mktemp("tokens"), list(itertools.chain(*docs))
    path = {
        "megatron": lambda: write_megatron(folder / "a.bin", docs, dtype, longest=7),
        "datatrove": lambda: write_datatrove(folder / "a.ds", docs, dtype),
        "olmo": lambda: write_olmo(folder / "a.npy", docs, dtype),
        "flat": lambda: write_flat(folder / "a.bin", ids, dtype),
        "llm.c": lambda: write_llm_c(folder / "a.bin", ids, dtype),
        "numpy": lambda: write_numpy(folder / "a.npy", ids, dtype),
    }[form]()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "_block_size", lambda size: block)
        patch.setattr("varprep.read.from_tokens._READ_AHEAD", ahead)
        patch.setattr("varprep.read.document_indexes._DOCUMENTS_AT_ONCE", 5)
        options = ReadOptions(format="tokens", token_type=dtype if form == "flat" else None)
        read = read_sources(find_inputs([path], options).with_vocabulary(IdRange(300, EOS)).train)
    assert [record["input_ids"] for record in read.values] == [[] if ids == [EOS] else ids for ids in docs]
    assert read.lines == list(range(1, len(docs) + 1)) and not read.bad


@pytest.mark.parametrize(
    "named", [["d/a.idx"], ["d/a.bin"], ["d/a"], ["d/a.bin", "d/a.idx"], ["d/a.*"], ["d/*.idx"], ["d"]]
)
def test_a_megatron_dataset_is_read_once_by_any_of_its_names(named):
    os.mkdir("d")
    write_megatron("d/a.bin")
    Path("d/statistics.json").write_text('{"about": "the tokens"}')
    assert examples(*named) == DOCUMENTS


@pytest.mark.parametrize("names", [("A.BIN", "A.IDX"), ("A.bin", "A.IDX"), ("A.BIN", "A.idx")], ids=" ".join)
def test_the_case_of_megatrons_suffixes_does_not_matter(names):
    os.mkdir("d")
    write_megatron("a.bin")
    data, index = (f"d/{name}" for name in names)
    os.rename("a.bin", data)
    os.rename("a.idx", index)
    for named in ([data], [index], [data, index], ["d/A"], ["d/*"], ["d"]):
        assert examples(*named) == DOCUMENTS
    varprep.tokenize(index, tokenizer=tiny_tokenizer(), output="out")
    os.rename("d", "moved")
    assert varprep.verify("out", source="all", input=[f"moved/{names[1]}"])["ok"]


@pytest.mark.parametrize(
    ("write", "data", "mask"), [(write_datatrove, "a.ds", "a.ds.loss"), (write_olmo, "data-0.npy", "mask-0.npy")]
)
def test_names_in_upper_case_keep_their_index_and_their_mask(write, data, mask):
    os.mkdir("d")
    write(f"d/{data}")
    write_flat(f"d/{mask}", [token % 2 for token in IDS], "uint8")
    varprep.tokenize("d", tokenizer=tiny_tokenizer(), output="lower")
    for name in os.listdir("d"):
        os.rename(f"d/{name}", f"d/{name.upper()}")
    for named in ("d", f"d/{data.upper()}"):
        varprep.tokenize(named, tokenizer=tiny_tokenizer(), output="upper", overwrite=True)
        assert table("upper") == table("lower")
    assert IGNORE in table("upper")["labels"][0].as_py()


def test_a_folder_with_the_text_too_gives_the_text_unless_tokens_are_asked_for():
    os.mkdir("d")
    write_megatron("d/a.bin")
    Path("d/a.jsonl").write_text('{"text": "w1"}\n')
    assert examples("d") == [ids_of("w1")]
    assert examples("d", format="tokens") == DOCUMENTS


def test_an_index_that_ends_no_document_has_one_for_each_sequence():
    index = Path(write_megatron("a.bin")).with_suffix(".idx")
    data = index.read_bytes()
    index.write_bytes(data[:26] + struct.pack("<Q", 1) + data[34 : -8 * len(DOCUMENTS)])
    assert examples("a") == DOCUMENTS


@pytest.mark.parametrize("to", ["megatron", "nanotron", "nanogpt", "olmo", "mds", "parquet"])
def test_an_export_of_texts_reads_back(to):
    given = varprep.split(varprep.tokenize(texts(60), tokenizer=tiny_tokenizer()), validation=9, output="given")
    varprep.export(given, to=to, output="export", shard_size=900)
    flags = {"format": "tokens"} if to == "nanogpt" else {}
    varprep.tokenize("export", tokenizer=tiny_tokenizer(), validation_split="validation", output="back", **flags)
    assert [table("back", split) for split in ("train", "validation")] == [
        table("given", split) for split in ("train", "validation")
    ]
    assert varprep.verify("back", source="all")["ok"]


@pytest.mark.parametrize("to", ["olmo", "mds", "parquet"])
def test_an_export_of_chats_reads_back_with_its_mask(to):
    varprep.export(varprep.tokenize(chats(60), tokenizer=tiny_tokenizer(), output="given"), to=to, output="export")
    varprep.tokenize("export/train/*", tokenizer=tiny_tokenizer(), output="back")
    assert table("back") == table("given")
    assert varprep.verify("back", source="all")["ok"]


@pytest.mark.parametrize(("records", "align"), [(chats(60), 1), (chats(60), 8), (texts(60), 8)])
def test_the_packed_rows_of_megatron_bridge_read_back_as_their_examples(records, align):
    given = varprep.tokenize(records, tokenizer=tiny_tokenizer(), output="given")
    varprep.export(varprep.pack(given, seq_len=128, align=align), to="megatron-bridge", output="export")
    varprep.tokenize("export", tokenizer=tiny_tokenizer(), output="back")
    assert sorted(map(repr, table("back").to_pylist())) == sorted(map(repr, table("given").to_pylist()))
    assert varprep.verify("back", source="all")["ok"]


@pytest.mark.parametrize("to", ["mds", "parquet"])
def test_packed_rows_that_do_not_say_where_padding_starts_are_refused(to):
    rows = varprep.pack(varprep.tokenize(texts(60), tokenizer=tiny_tokenizer()), seq_len=128)
    varprep.export(rows, to=to, output="export")
    with pytest.raises(varprep.VarprepError, match="already packed"):
        examples("export")


@pytest.mark.parametrize(
    ("data", "mask"),
    [
        ("a.ds", "a.ds.loss"),
        ("token_ids_part_0003.npy", "labels_mask_part_0003.npy"),
        ("input_ids.npy", "label_mask.npy"),
    ],
)
def test_a_mask_beside_the_ids_is_used(data, mask):
    os.mkdir("d")
    write_flat(f"d/{data}")
    write_flat(f"d/{mask}", [token % 2 == 0 for token in IDS], bool)
    assert "a loss mask and no index" in fault("d", format="tokens")
    (write_datatrove if data.endswith(".ds") else write_olmo)(f"d/{data}")
    varprep.tokenize("d", format="tokens", tokenizer=tiny_tokenizer(), output="out")
    assert table("out")["labels"].to_pylist() == [[IGNORE if n % 2 else n for n in ids] for ids in DOCUMENTS]
    assert "loss mask" in fault(f"d/{mask}", format="tokens")
    os.truncate(f"d/{mask}", len(IDS) - 1)
    assert f"{mask} has {len(IDS) - 1:,} entries" in fault("d", format="tokens")


def test_shards_that_start_each_document_with_eos_lose_nothing_but_the_first(caplog):
    stream = [EOS, *IDS[:-1]]
    write_llm_c("0.bin", stream[:300]), write_llm_c("1.bin", stream[300:])
    assert list(itertools.chain(*examples("0.bin", "1.bin", format="tokens"))) == stream[1:]
    assert "no EOS ends 2 records" in caplog.text


def test_a_flat_file_that_starts_each_document_with_eos_is_not_cut_off():
    assert list(itertools.chain(*examples(write_flat("a.bin", [EOS, *IDS[:-1]]), format="tokens"))) == IDS[:-1]


@pytest.mark.parametrize("to", ["megatron", "nanotron", "olmo", "mds", "parquet"])
def test_an_export_that_lacks_any_file_of_a_shard_is_refused(to):
    given = varprep.tokenize(chats(30) if to == "olmo" else texts(60), tokenizer=tiny_tokenizer())
    varprep.export(given, to=to, output="export", shard_size=900)
    paths = sorted(Path("export/train").glob("*00001*"))
    assert paths
    for path in paths:
        path.rename("away")
        assert path.name in fault("export") and path.name in fault("export/train")
        Path("away").rename(path)


def test_a_file_that_lacks_the_index_or_mask_of_its_neighbours_is_refused():
    os.mkdir("d")
    write_datatrove("d/a.ds"), write_datatrove("d/b.ds"), write_flat("d/a.ds.loss", [1] * len(IDS), bool)
    assert "b.ds has no loss mask" in fault("d") and "b.ds has no loss mask" in fault("d/*.ds")
    os.mkdir("e")
    write_megatron("e/a.bin"), write_flat("e/b.bin")
    assert "b.bin has no index" in fault("e")
    assert examples("e", format="tokens") == 2 * DOCUMENTS


def test_a_script_beside_flat_files_is_not_taken_for_the_data():
    os.mkdir("d")
    write_flat("d/train.bin"), Path("d/prepare.py").write_text("import numpy\n")
    assert "--format tokens" in fault("d")
    assert examples("d", format="tokens") == DOCUMENTS


def test_verify_takes_a_moved_megatron_dataset_by_its_index():
    varprep.tokenize(write_megatron("a.bin"), tokenizer=tiny_tokenizer(), output="out")
    os.rename("a.bin", "b.bin"), os.rename("a.idx", "b.idx")
    assert varprep.verify("out", source="all", input="b.idx")["ok"]


def test_ids_that_begin_like_a_compressed_file_are_ids(gpt2):
    assert Path(write_flat("a.bin", [35615, 8, 50256])).read_bytes().startswith(b"\x1f\x8b")
    assert examples("a.bin", tokenizer=gpt2, format="tokens") == [[35615, 8, 50256]]


@pytest.mark.parametrize("eos_id", [0, 2, "last"])
@pytest.mark.parametrize("size", [200, 50_257, 128_256, 262_144])
@pytest.mark.parametrize("count", [3, 500])
def test_no_wrong_token_type_passes(read_sources, size, eos_id, count):
    eos_id = size - 1 if eos_id == "last" else eos_id
    ids = np.random.default_rng(0).zipf(1.2, (count, 9)) % (size - 24) + 20
    ids[:, -1] = eos_id
    types = [name for name in ("uint8", "uint16", "uint32", "uint64") if size <= np.iinfo(name).max]
    for written, named in itertools.product(types, ("uint8", "uint16", "uint32", "uint64")):
        found = find_inputs([write_flat("a.bin", ids, written)], ReadOptions(token_type=named))
        sources = found.with_vocabulary(IdRange(size, eos_id)).train
        if written == named:
            assert [record["input_ids"] for record in read_sources(sources).values] == ids.tolist()
            continue
        with pytest.raises(varprep.VarprepError, match="--token-type") as raised:
            read_sources(sources)
        if np.dtype(written).itemsize > np.dtype(named).itemsize:
            assert f"--token-type {written}" in str(raised.value)


def test_a_file_whose_type_changes_halfway_is_refused():
    Path("a.bin").write_bytes(np.array(IDS * 50, "u2").tobytes() + np.array(IDS * 50, "u4").tobytes())
    assert "--token-type uint32" in fault("a.bin", format="tokens")


@pytest.mark.parametrize(
    ("write", "flags", "said"),
    [
        (lambda: write_flat("a.bin"), {}, "a.bin: no index lies beside it"),
        (lambda: write_flat("a.bin"), {"token_type": "uint32"}, "--token-type"),
        (lambda: write_flat("a.bin", [BOS, 9, 999, EOS]), {"format": "tokens"}, "token 3: the id 999 is not among"),
        (lambda: write_megatron("a.bin", [[9, -1]], "int32"), {}, "token 2: the id -1 is not among"),
        (lambda: write_megatron("a.bin"), {"token_type": "uint32"}, "its ids are uint16"),
        (lambda: write_megatron("a.bin", [[8 + n, 7] for n in range(20)]), {}, "end with the id 7"),
        (lambda: write_flat("a.bin", [9] * 900), {"format": "tokens"}, "no EOS (id 2)"),
        (lambda: write_numpy("a.npy", [9] * 900), {"format": "tokens"}, "no EOS (id 2)"),
        (lambda: write_flat("a.bin", [9] * 90_000), {"format": "tokens", "max_record_size": 999}, "no EOS (id 2)"),
        (lambda: write_megatron("a.bin", [[9] * 900]), {"max_record_size": 999}, "document 1: a record exceeds"),
        (lambda: write_numpy("a.npy", [IDS, IDS]), {"format": "tokens"}, "one flat array"),
        (lambda: write_flat("a.bin.gz"), {"format": "tokens"}, "not a pipe or a compressed one"),
        (lambda: write_flat("a.idx"), {}, "a.bin, which is missing"),
        (lambda: write_flat("a.bin", []), {"format": "tokens"}, "has no records"),
    ],
)
def test_a_bad_file_gets_one_line_even_where_bad_records_are_skipped(write, flags, said):
    assert said in fault(write(), **flags)


@pytest.mark.parametrize(
    ("write", "name", "shortened"),
    [
        (write_megatron, "a.bin", "a.bin"),
        (write_megatron, "a.bin", "a.idx"),
        (write_datatrove, "a.ds", "a.ds"),
        (write_datatrove, "a.ds", "a.ds.index"),
        (write_olmo, "a.npy", "a.npy"),
        (write_olmo, "a.npy", "a.csv.gz"),
        (write_llm_c, "a.bin", "a.bin"),
        (write_numpy, "a.npy", "a.npy"),
    ],
)
def test_a_cut_file_is_refused(write, name, shortened):
    size = os.path.getsize(write(name) and shortened)
    for kept in (size - 1, size - 8, size - 2 * len(DOCUMENTS[-1]), size // 2, 20):
        os.truncate(write(name) and shortened, kept)
        assert "again" in fault(name, format="tokens"), kept


def test_a_flat_file_that_ends_inside_a_document_has_one_bad_record():
    with pytest.raises(varprep.VarprepError, match=r"a\.bin document 40: the file ends inside this document"):
        examples(write_flat("a.bin", IDS[:-1]), format="tokens")
    assert examples("a.bin", format="tokens", on_bad_record="skip") == DOCUMENTS[:-1]


def test_any_changed_byte_of_a_megatron_index_is_refused_or_harmless(read_sources):
    whole = Path(write_megatron("a.bin", DOCUMENTS[:3], longest=9)).with_suffix(".idx").read_bytes()
    for place, change in itertools.product(range(len(whole)), (1, 128)):
        Path("a.idx").write_bytes(whole[:place] + bytes([whole[place] ^ change]) + whole[place + 1 :])
        try:
            read = read_sources(find_inputs(["a"], ReadOptions()).with_vocabulary(IdRange(400, EOS)).train)
        except varprep.VarprepError:
            continue
        assert [n for record in read.values for n in record["input_ids"]] == IDS[: sum(map(len, DOCUMENTS[:3]))]


@pytest.mark.parametrize("write", [write_megatron, write_flat])
def test_workers_parts_limits_and_maps_treat_it_like_any_input(write):
    options = {"tokenizer": tiny_tokenizer(), "format": "tokens"}
    varprep.tokenize(write("a.bin"), workers=1, output="one", **options)
    varprep.tokenize("a.bin", workers=2, output="two", **options)
    varprep.join(
        [varprep.tokenize("a.bin", part=f"{n}/3", output=f"{n}", **options) for n in range(3)], output="joined"
    )
    assert shard_bytes("one") == shard_bytes("two") == shard_bytes("joined")
    assert provenance("one")["line"].to_pylist() == list(range(1, 41))
    assert examples("a.bin", limit=17, **options) == DOCUMENTS[:17]
    assert (
        examples("a.bin", map=lambda record: {"input_ids": record["input_ids"][1:]}, **options)[3] == DOCUMENTS[3][1:]
    )
    assert varprep.verify("joined", source="all")["ok"]
    write("a.bin", {write_flat: [9, *IDS[1:]], write_megatron: [[9, *DOCUMENTS[0][1:]], *DOCUMENTS[1:]]}[write])
    assert not varprep.verify("one", source="all")["ok"]


def test_a_pipeline_leaves_the_input_alone_and_gives_the_rows_of_the_text(shell):
    before = Path(write_megatron("a.bin")).read_bytes()
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in texts(40)))
    for name in ("a.idx", "a.jsonl"):
        shell(f"varprep tokenize {name} --tokenizer {tiny_tokenizer()} | varprep pack --seq-len 64 -o {name}.out")
    assert table("a.idx.out") == table("a.jsonl.out")
    assert Path("a.bin").read_bytes() == before


def test_a_recipe_reuses_the_blocks_of_a_moved_file_and_notices_a_new_index(monkeypatch, caplog):
    monkeypatch.setenv("VARPREP_CACHE", "cache")
    caplog.set_level("INFO", "varprep")

    def run(name):
        recipe = {"inputs": name, "tokenizer": tiny_tokenizer(), "stages": [], "output": "out", "overwrite": True}
        Path("recipe.yaml").write_text(json.dumps(recipe))
        return table(varprep.run("recipe.yaml"))["input_ids"].to_pylist()

    assert run(write_megatron("a.bin")) == DOCUMENTS
    os.rename("a.bin", "b.bin"), os.rename("a.idx", "b.idx")
    assert run("b.bin") == DOCUMENTS and "reused" in caplog.text
    assert run(write_megatron("b.bin", [IDS[:5], IDS[5:]])) == [IDS[:5], IDS[5:]]
    write_megatron("b.bin", DOCUMENTS * 20)
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 1000)
    assert varprep.run("recipe.yaml", dry_run=True)["tokens"] == pytest.approx(20 * len(IDS), rel=0.05)


def test_a_file_that_changes_before_its_tokens_are_saved_is_noticed():
    unsaved = varprep.tokenize(write_megatron("a.bin"), tokenizer=tiny_tokenizer())
    write_flat("a.bin", IDS[::-1])
    os.utime("a.bin", (1, 1))
    with pytest.raises(varprep.VarprepError, match=r"a\.bin was changed or removed"):
        unsaved.save("out")
    assert not os.path.exists("out")


def test_a_test_set_may_be_a_file_of_ids():
    long = [ids for ids in DOCUMENTS if len(ids) > 25]
    given = varprep.tokenize(write_megatron("a.bin"), tokenizer=tiny_tokenizer())
    clean = varprep.decontaminate(given, against=write_megatron("test.bin", long[:2]), output="out")
    assert table(clean)["input_ids"].to_pylist() == [ids for ids in DOCUMENTS if ids not in long[:2]]
