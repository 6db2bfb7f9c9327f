import json
import logging
import pickle
import shlex
import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests import samples
from tests.samples import ids_of, table, tiny_tokenizer, write_jsonl
from varprep.exports.export_format import shard_number
from varprep.options.export import FORMAT_NAMES

TEXTS = samples.texts(200)


def tokenized(folder, records, **options):
    return varprep.tokenize(write_jsonl(folder / "records.jsonl", records), tokenizer=tiny_tokenizer(), **options)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    home = tmp_path_factory.mktemp("text")
    return tokenized(home, TEXTS, output=home / "examples").path


def everything(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def marker(folder):
    return json.loads(Path(folder, ".varprep-export.json").read_text())


def megatron_documents(folder, split="train"):
    """Each document as its sequences."""
    documents = []
    for path in sorted(Path(folder, split).glob("*.idx")):
        index, data = path.read_bytes(), path.with_suffix(".bin").read_bytes()
        magic, version, code, count, bounds = struct.unpack_from("<9sQBQQ", index)
        assert (magic, version, len(index)) == (b"MMIDIDX\0\0", 1, 34 + 12 * count + 8 * bounds)
        numbers = struct.unpack_from(f"<{count}i{count}q{bounds}q", index, 34)
        lengths, offsets, firsts = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
        dtype = {8: "<u2", 4: "<i4"}[code]
        sequences = [np.frombuffer(data, dtype, n, at).tolist() for n, at in zip(lengths, offsets, strict=True)]
        documents += [sequences[firsts[n] : firsts[n + 1]] for n in range(bounds - 1)]
    return documents


def test_megatron_has_a_document_for_each_example(text, tmp_path):
    varprep.export(text, to="megatron", output=tmp_path / "out", shard_size=2000)
    assert len(list((tmp_path / "out/train").glob("*.bin"))) > 3
    assert megatron_documents(tmp_path / "out") == [[ids_of(record["text"])] for record in TEXTS]


def test_the_pieces_of_a_split_example_are_one_megatron_document_and_a_warning(text, tmp_path, caplog):
    varprep.export(varprep.truncate(text, max_length=16, overflow="split"), to="megatron", output=tmp_path / "out")
    documents = megatron_documents(tmp_path / "out")
    assert [[token for piece in pieces for token in piece] for pieces in documents] == [
        ids_of(record["text"]) for record in TEXTS
    ]
    assert max(len(piece) for pieces in documents for piece in pieces) == 16
    assert "no EOS between" in caplog.text


def test_repeats_of_one_example_are_documents_of_their_own(tmp_path, caplog):
    run = varprep.repeat_epochs(varprep.pad(tokenized(tmp_path, TEXTS[:1]), seq_len=64), epochs=3)
    varprep.export(run, to="megatron", output=tmp_path / "out")
    assert megatron_documents(tmp_path / "out") == [[ids_of(TEXTS[0]["text"])]] * 3
    assert "their 3 epochs" in caplog.text


@settings(max_examples=15)
@given(seq_len=st.integers(2, 90), steps=st.integers(1, 60), batch=st.integers(1, 3), size=st.integers(600, 9000))
def test_nanotron_windows_are_the_rows_of_the_run(text, tmp_path_factory, seq_len, steps, batch, size):
    home = tmp_path_factory.mktemp("run")
    rows = varprep.pack(text, seq_len=seq_len, target="nanotron")
    run = varprep.repeat_epochs(rows, steps=steps, batch_size=batch, output=home / "run")
    varprep.export(run, to="nanotron", output=home / "out", shard_size=size)
    windows, lengths = [], []
    for path in sorted((home / "out/train").glob("*.ds")):
        ids = np.fromfile(path, "<u2")
        assert len(ids) % (batch * (seq_len + 1)) == 0
        assert Path(f"{path}.metadata").read_text().split("\n")[:2] == [
            "2",
            str(len(ids)),
        ]
        windows += ids.reshape(-1, seq_len + 1).tolist()
        lengths += np.diff(np.fromfile(f"{path}.index", "<u8").astype(int), prepend=0).tolist()
    assert len(windows) == steps * batch
    assert windows == table(run)["input_ids"].to_pylist()
    assert lengths == samples.provenance(run)["length"].to_pylist()


@pytest.mark.parametrize(("vocabulary", "size"), [(65_536, 2), (65_537, 4)])
def test_an_id_takes_two_bytes_only_while_the_last_added_token_fits(tmp_path, vocabulary, size):
    tokenizer = json.loads(Path(tiny_tokenizer(), "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"x{number}": number for number in range(306, vocabulary - 1)}
    tokenizer["added_tokens"].append({**tokenizer["added_tokens"][0], "id": vocabulary - 1, "content": "<last>"})
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    ids = [1, vocabulary - 1, 2]
    records = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids}])
    examples = varprep.tokenize(records, tokenizer=tmp_path / "tokenizer.json", eos_token="</s>")
    varprep.export(examples, to="megatron", output=tmp_path / "megatron")
    varprep.export(examples, to="nanotron", output=tmp_path / "nanotron")
    assert megatron_documents(tmp_path / "megatron") == [[ids]]
    assert np.fromfile(next(tmp_path.glob("nanotron/train/*.ds")), f"<u{size}").tolist() == ids
    assert marker(tmp_path / "nanotron")["token_bytes"] == size
    both = varprep.tokenize(records, validation_input=records, tokenizer=tmp_path / "tokenizer.json", eos_token="</s>")
    if size == 4:
        with pytest.raises(varprep.UsageError, match="16-bit ids, and this tokenizer has 65,537"):
            varprep.export(both, to="nanogpt", output=tmp_path / "nanogpt")
    else:
        varprep.export(both, to="nanogpt", output=tmp_path / "nanogpt")
        assert np.memmap(tmp_path / "nanogpt/train.bin", dtype=np.uint16, mode="r").tolist() == ids


def test_nanogpt_gets_each_split_in_one_file_and_the_size_of_the_vocabulary(text, tmp_path, shell):
    folder = varprep.split(text, validation=9, output=tmp_path / "split")
    summary = shell("varprep export split --to nanogpt --shard-size 700 -o 'my export'").stderr
    (setting,) = (shlex.split(line)[2] for line in summary.splitlines() if "train.py" in line)
    home = Path("data", setting.removeprefix("--dataset="))  # as train.py joins them
    for split, name in (("train", "train.bin"), ("validation", "val.bin")):
        stream = [token for ids in table(folder, split)["input_ids"].to_pylist() for token in ids]
        assert np.memmap(home / name, dtype=np.uint16, mode="r").tolist() == stream
    assert pickle.loads((home / "meta.pkl").read_bytes()) == {"vocab_size": 306}
    assert f"val.bin has only {len(stream)} tokens" in summary


def test_a_pipe_with_no_validation_split_is_refused_for_nanogpt(text, tmp_path, shell):
    assert "val.bin" in shell(f"varprep sort {text} --by length | varprep export --to nanogpt -o out", status=2).stderr
    shell(f"varprep split {text} --validation 9 | varprep export --to nanogpt -o out")
    assert (tmp_path / "out/val.bin").exists()


@pytest.mark.parametrize("to", ["megatron", "nanogpt", "olmo"])
def test_a_trainer_that_shuffles_warns_of_a_lost_sort(text, tmp_path, caplog, to):
    varprep.export(varprep.sort(varprep.split(text, validation=9), by="length"), to=to, output=tmp_path / "out")
    assert "undoes the sort by length" in caplog.text


@pytest.mark.parametrize("to", ["megatron", "megatron-bridge", "nanotron", "nanogpt", "olmo"])
@pytest.mark.parametrize("options", [{"weight_column": "w"}, {"token_column": ["score"]}])
def test_a_format_with_no_place_for_weights_or_token_columns_refuses_them(tmp_path, to, options):
    examples = tokenized(tmp_path, [{"input_ids": [7, 8], "score": [0.5, 1.5], "w": 2}], **options)
    for dataset in (examples, varprep.pack(examples, seq_len=8)):
        with pytest.raises(varprep.UsageError, match=r"would drop .*(weights|score).*--to parquet"):
            varprep.export(dataset, to=to, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("records", "stage", "options"),
    [
        (samples.texts, "sort", {"by": "length"}),
        (samples.chats, "pack", {"seq_len": 64, "target": "trl"}),
        (samples.chats, "pack", {"seq_len": 64, "target": "torchtune"}),
        (samples.pairs, "pad", {"seq_len": 64, "target": "llama-factory"}),
        (samples.unpaired, "pad", {"seq_len": 64}),
    ],
)
def test_parquet_has_the_columns_of_the_folder(tmp_path, records, stage, options):
    examples = varprep.split(tokenized(tmp_path, records(60), keep=["level"] * (stage == "sort")), validation=5)
    folder = getattr(varprep, stage)(examples, output=tmp_path / "folder", **options)
    varprep.export(folder, to="parquet", output=tmp_path / "out", shard_size=3000, compression="zstd")
    for split in ("train", "validation"):
        found = pq.read_table(tmp_path / "out" / split)
        assert found.to_pylist() == table(folder, split).to_pylist()
        assert found.schema.equals(table(folder, split).schema)


def test_load_dataset_opens_parquet_and_never_serves_an_earlier_export(text, tmp_path):
    from datasets import load_dataset

    for seed in (0, 1):
        held_out = varprep.split(text, validation=7, seed=seed, output=tmp_path / f"split{seed}")
        varprep.export(held_out, to="parquet", output=tmp_path / "out", overwrite=True)
        loaded = load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")
        assert {split: rows.to_list() for split, rows in loaded.items()} == {
            split: table(held_out, split).to_pylist() for split in ("train", "validation")
        }


@pytest.mark.parametrize("to", ["megatron", "nanotron", "parquet", "megatron-bridge", "mds"])
def test_the_bytes_are_the_same_from_memory_a_folder_a_pipe_and_a_spill(text, tmp_path, shell, to):
    run = varprep.repeat_epochs(varprep.pack(text, seq_len=15, target="nanotron"), epochs=3, batch_size=2)
    options = {"to": to, "shard_size": 9000}
    varprep.export(run, output=tmp_path / "memory", workers=1, **options)
    varprep.export(run.save(tmp_path / "run"), output=tmp_path / "folder", workers=2, memory=2000, **options)
    on_disk = varprep.pack(text, seq_len=15, target="nanotron", memory=2000)
    spilled = varprep.repeat_epochs(on_disk, epochs=3, batch_size=2)
    varprep.export(spilled, output=tmp_path / "spill", memory=2000, **options)
    shell(
        f"varprep pack {text} --seq-len 15 --target nanotron | varprep repeat-epochs --epochs 3 --batch-size 2 "
        f"| varprep export --to {to} --shard-size 9000 -o pipe"
    )
    for other in ("folder", "spill", "pipe"):
        assert everything(tmp_path / other) == everything(tmp_path / "memory"), other


@pytest.mark.parametrize("to", FORMAT_NAMES)
def test_the_export_lists_every_file_and_counts_every_token(text, tmp_path, to):
    examples = varprep.split(text, validation=9)
    dataset = varprep.pad(examples, seq_len=64) if to == "megatron-bridge" else examples
    varprep.export(dataset, workers=2, to=to, output=tmp_path / "out", shard_size=4000)
    found, noted = everything(tmp_path / "out"), marker(tmp_path / "out")
    del found[".varprep-export.json"]
    assert {file["path"]: (file["size"], file["checksum"]) for file in noted["files"]} == {
        path: (len(data), xxhash.xxh3_128_hexdigest(data)) for path, data in found.items()
    }
    shards = [shard for split in noted["splits"].values() for shard in split["shards"]]
    assert sum(shard["tokens"] for shard in shards) == sum(len(ids_of(record["text"])) for record in TEXTS)
    assert [split["rows"] for split in noted["splits"].values()] == [191, 9]
    assert noted["token_bytes"] == (None if to in ("parquet", "mds", "megatron-bridge") else 2)
    assert not noted["token_bytes"] or all(len(found[shard["path"]]) == 2 * shard["tokens"] for shard in shards)


@pytest.mark.parametrize("to", ["megatron", "nanotron"])
def test_a_mask_is_lost_only_when_asked(tmp_path, to, caplog):
    chats = tokenized(tmp_path, samples.chats(20), output=tmp_path / "chats")
    masked = sum(labels[1:].count(-100) for labels in table(chats)["labels"].to_pylist())
    for dataset in (chats, varprep.sort(chats, by="length")):
        with pytest.raises(varprep.UsageError, match=f"{masked} masked tokens would be trained.*--drop-mask"):
            varprep.export(dataset, to=to, output=tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))
    with caplog.at_level(logging.INFO, "varprep"):
        varprep.export(chats, to=to, output=tmp_path / "out", drop_mask=True)
    assert f"{masked} more tokens will be trained" in caplog.text
    assert marker(tmp_path / "out")["mask_dropped"]


def test_a_mask_that_comes_by_pipe_is_refused_too(tmp_path, shell):
    write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [1, 7, 8, 2], "labels": [-100, -100, 8, 2]}])
    done = shell(
        f"varprep tokenize ids.jsonl --tokenizer {tiny_tokenizer()} | varprep export --to megatron -o x", status=2
    )
    assert "1 masked token would be trained" in done.stderr


def test_examples_that_are_trained_throughout_have_no_mask_to_lose(tmp_path):
    varprep.export(tokenized(tmp_path, samples.chats(20), train_on="all"), to="megatron", output=tmp_path / "out")
    assert not marker(tmp_path / "out")["mask_dropped"]


def test_what_a_reader_would_misread_is_refused_with_what_works(text, tmp_path):
    pairs = tokenized(tmp_path, samples.pairs(5))
    for dataset, options, remedy in [
        (pairs, {"to": "megatron", "drop_mask": True}, "--to parquet"),
        (pairs, {"to": "nanotron"}, "--to parquet"),
        (varprep.pack(text, seq_len=64, strategy="concat"), {"to": "nanotron"}, "pack --target nanotron"),
        (pairs, {"to": "olmo"}, "--to parquet or mds"),
        (varprep.pad(pairs, seq_len=64), {"to": "megatron-bridge"}, "--to parquet or mds"),
        (text, {"to": "megatron-bridge"}, "varprep pack"),
        (text, {"to": "nanogpt"}, "varprep split --validation"),
        (varprep.pack(text, seq_len=64), {"to": "nanogpt"}, "Export the examples"),
        (varprep.pad(text, seq_len=64), {"to": "olmo"}, "Export the examples"),
        (text, {"to": "olmo", "drop_mask": True}, "Drop --drop-mask"),
        (text, {"to": "mds", "shard_size": "5GB"}, "Lower --shard-size"),
        (text, {"to": "mds", "compression": "zstd"}, "Drop --compression"),
        (text, {"to": "megatron", "compression": "zstd"}, "Drop --compression"),
        (text, {"to": "parquet", "drop_mask": True}, "Drop --drop-mask"),
        (text, {"to": "parquet", "output": "-"}, "Pass -o OUT"),
        (text, {"to": "parquet", "output": None}, "--output is required"),
        (text, {}, "--to is required"),
    ]:
        with pytest.raises(varprep.UsageError, match=remedy):
            varprep.export(dataset, **{"output": tmp_path / "out", **options})
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("to", ["megatron-bridge", "mds"])
def test_a_trainer_with_one_step_size_is_not_given_a_run_with_two(text, tmp_path, to):
    run = varprep.join(
        [varprep.repeat_epochs(varprep.pack(text, seq_len=64), steps=2, batch_size=n) for n in (4, 2)],
        allow_repeats=True,
    )
    with pytest.raises(varprep.UsageError, match="one step size"):
        varprep.export(run, to=to, output=tmp_path / "out")


def test_an_export_is_replaced_only_with_overwrite_and_then_wholly(text, tmp_path):
    varprep.export(text, to="parquet", output=tmp_path / "out")
    with pytest.raises(varprep.VarprepError, match="--overwrite"):
        varprep.export(text, to="megatron", output=tmp_path / "out")
    varprep.export(text, to="megatron", output=tmp_path / "out", overwrite=True)
    varprep.export(text, to="megatron", output=tmp_path / "fresh")
    assert everything(tmp_path / "out") == everything(tmp_path / "fresh")


def test_an_export_never_replaces_its_input(text):
    for dataset in (text, varprep.sort(text, by="length")):
        with pytest.raises(varprep.UsageError, match="holds an input"):
            varprep.export(dataset, to="parquet", output=text, overwrite=True)


def test_a_cut_pipe_publishes_nothing(text, tmp_path, shell):
    shell(f"varprep sort {text} --by length | head -c 9000 | varprep export --to megatron -o out", status=1)
    assert not list(tmp_path.glob("*out*"))


def test_a_second_try_keeps_the_finished_shards(text, tmp_path, monkeypatch, caplog):
    from varprep.model import checked

    def creating(folder, name, create=checked.checked_writer):
        if "00002-of" in name:
            raise KeyboardInterrupt
        return create(folder, name)

    options = {"to": "nanotron", "shard_size": 2000, "workers": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checked, "checked_writer", creating)
        varprep.export(text, output=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    with caplog.at_level(logging.INFO, "varprep"):
        varprep.export(text, output=tmp_path / "out", **options)
    assert "finished by an earlier attempt" in caplog.text
    varprep.export(text, output=tmp_path / "fresh", **options)
    assert everything(tmp_path / "out") == everything(tmp_path / "fresh")


def test_the_summary_weights_every_megatron_shard_by_its_tokens(text, tmp_path, shell):
    summary = shell(f"varprep export {text} --to megatron --shard-size 700 -o 'my export'").stderr
    _, *blend = shlex.split(next(line for line in summary.splitlines() if "--train-data-path" in line))
    shards = sorted(tmp_path.glob("my export/train/*.bin"))
    assert len(shards) > 10
    assert [tmp_path / f"{prefix}.bin" for prefix in blend[1::2]] == shards
    assert [int(weight) for weight in blend[::2]] == [shard.stat().st_size // 2 for shard in shards]


def test_names_sort_in_stored_order_beyond_a_hundred_thousand_shards():
    names = [shard_number(index, 200_000) for index in (0, 9, 20_000, 99_999, 100_000, 199_999)]
    assert names == sorted(names)
