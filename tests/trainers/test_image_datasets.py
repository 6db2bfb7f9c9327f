"""Images through records, stages and layouts. The oracle is the files themselves, and each image's size in tokens."""

import base64
import io
import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import varprep
from tests.trainers import vision_families
from varprep.errors import UsageError, VarprepError

QUIET = {"quiet": True, "workers": 1}
ANSWER = {"role": "assistant", "content": "a red circle"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision_families.save_processor("qwen2_5_vl", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def processor(model):
    return vision_families.load_processor(model)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return vision_families.chats(tmp_path_factory.mktemp("pictures"), [1, 0, 2, 1, 0, 0, 3, 1] * 8)


@pytest.fixture(scope="module")
def examples(chats, model):
    return varprep.tokenize(chats, tokenizer=model, **QUIET)


@pytest.fixture(scope="module")
def pairs(chats, model):
    def pair(record):
        *prompt, chosen = record["messages"]
        return {"prompt": prompt, "chosen": [chosen], "rejected": [ANSWER], "images": record["images"]}

    return varprep.tokenize(map(pair, chats), tokenizer=model, **QUIET)


def picture(seed=0, size=(40, 30), format="JPEG"):
    vision_families.draw(*size, seed).save(saved := io.BytesIO(), format)
    return saved.getvalue()


def asking(content, **columns):
    return {"messages": [{"role": "user", "content": content}, ANSWER], **columns}


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def rows_of(dataset, split="train"):
    return [{name: values.tolist() for name, values in row.items()} for row in varprep.open(dataset, split)]


def stored_images(folder):
    return sum(path.stat().st_size for path in folder.glob(".images/*.images"))


def assert_images_are_whole(dataset, processor):
    """Each listed image has exactly the tokens that the processor gives its bytes, and no other token is an image's."""
    reader, seen = varprep.open(dataset), []
    start_id, pad, end = processor.tokenizer.convert_tokens_to_ids(
        ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    )
    for row in reader:
        for prefix in [name.removesuffix("image_ids") for name in row if name.endswith("image_ids")]:
            ids = row.get(f"multimodal_{prefix}input_ids", row.get(f"multimodal_{prefix}ids")).tolist()
            for image, start, length in zip(
                *(row[f"{prefix}image_{n}"] for n in ("ids", "starts", "lengths")), strict=True
            ):
                width, height = reader.image(image).size
                count = processor.image_processor.get_number_of_image_patches(height, width, {}) // 4
                assert ids[start : start + length] == [start_id, *[pad] * count, end]
                ids[start : start + length] = [0] * length
                seen.append(reader.image_bytes(image))
            assert not {start_id, pad, end} & set(ids)
    return seen


def test_every_way_to_keep_an_image_gives_the_same_example(model, tmp_path):
    data, text = picture(), {"type": "text", "text": "what is this"}
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a.jpg").write_bytes(data)
    encoded = base64.b64encode(data).decode()
    url, path = f"data:image/jpeg;base64,{encoded}", "pictures/a.jpg"
    parts = [
        {"type": "image", "image": path},
        {"type": "image", "path": str(tmp_path / path)},
        {"type": "image", "url": f"file://{tmp_path / path}"},
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "input_image", "image_url": url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": encoded}},
        {"inlineData": {"mimeType": "image/jpeg", "data": encoded}},
        {"image": {"format": "jpeg", "source": {"bytes": encoded}}},
    ]
    marked = asking("<image>what is this")
    files = {
        "parts": [asking([part, text]) for part in parts],
        "marks": [marked | {"images": [path]}, marked | {"image": path}, marked | {"images": [url]}],
        "slots": [asking([{"type": "image", "index": 0, "text": None}, text], images=[{"path": path, "bytes": None}])],
        "no_marks": [asking("what is this", image_path=path)],
        "image_folder": [asking("what is this", file_name=path)],
        "ollama": [{"messages": [{"role": "user", "content": "what is this", "images": [encoded]}, ANSWER]}],
        "llava": [{"image": path, "conversations": [
            {"from": "human", "value": "<image>what is this"}, {"from": "gpt", "value": ANSWER["content"]}
        ]}],
    }  # fmt: skip
    inputs = [jsonl(tmp_path / f"{name}.jsonl", records) for name, records in files.items()]
    in_table = [marked | {"images": [{"bytes": data, "path": "elsewhere.jpg"}]}]
    pq.write_table(pa.Table.from_pylist(in_table), tmp_path / "bytes.parquet")
    table = datasets.Dataset.from_list(in_table).cast_column("images", datasets.List(datasets.Image()))
    (tmp_path / "sheet.csv").write_text(f"image,question,answer\n{path},what is this,a red circle\n")
    made = [varprep.tokenize(one, tokenizer=model, **QUIET) for one in (inputs, tmp_path / "bytes.parquet", table)]
    made.append(varprep.tokenize(tmp_path / "sheet.csv", tokenizer=model, as_chat=True, **QUIET))
    made.append(varprep.tokenize(files["marks"], tokenizer=model, image_root=tmp_path, **QUIET))
    in_python = [marked | {"images": [data]}, marked | {"image": Image.open(tmp_path / path)}]
    made.append(varprep.tokenize(in_python, tokenizer=model, **QUIET))
    rows = [row for dataset in made for row in rows_of(dataset)]
    assert len(rows) == 24 and all(row == rows[0] for row in rows)
    assert varprep.open(made[1]).image_bytes(rows[0]["image_ids"][0]) == data


def test_bad_images_are_bad_records(model, tmp_path):
    whole = picture(size=(200, 200))
    broken_tables = whole.replace(b"\xff\xc4", b"\xff\xc4\x00\x05\xff\xff\xff\xff\xc4", 1)
    contents = {"good.jpg": whole, "cut.jpg": whole[:-200], "cut.png": picture(format="PNG")[:-30], "empty.jpg": b""}
    contents |= {"page.jpg": b"<html>404</html>", "cut.webp": picture(format="WEBP")[:-20], "tables.jpg": broken_tables}
    contents["zeros.jpg"] = whole[: len(whole) // 2].ljust(len(whole), b"\0")
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    Image.new("1", (10_000, 9_000)).save(tmp_path / "huge.png")
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    answered = {
        "messages": [{"role": "user", "content": "draw"}, {"role": "assistant", "content": [{"type": "image"}]}]
    }
    bad = [
        *((asking("<image>", images=[name]), "unreadable image") for name in contents if name != "good.jpg"),
        (asking("<image>", images=["huge.png"]), "image too large"),
        (asking("<image>", images=["absent.jpg"]), "missing image"),
        (asking("<image>", images=["."]), "missing image"),
        (asking("<image>", images=[None, "good.jpg"]), "missing image"),
        (asking("no mark", images=[None]), "missing image"),
        (asking("<image>", images=["https://example.invalid/a.jpg"]), "image elsewhere"),
        (asking("<image><image>", images=["good.jpg"]), "images and marks don't match"),
        (asking("<image>", images=["good.jpg"] * 2), "images and marks don't match"),
        (asking("<image>", images=[]), "images and marks don't match"),
        (asking("no mark", images=["good.jpg"]), "images and marks don't match"),
        (asking([{"type": "image", "image": "good.jpg"}, "<image> too"]), "images and marks don't match"),
        (asking([{"type": "image"}]), "images and marks don't match"),
        (asking([{"type": "image", "image": "good.jpg", "max_pixels": 9}]), "unused field"),
        (answered | {"images": ["good.jpg"]}, "image in an answer"),
        (asking("<image>", images=["good.jpg"], videos=["a.mp4"]), "not text"),
        (asking([audio]), "not text"),
    ]
    path = jsonl(tmp_path / "chats.jsonl", [asking("<image>", images=["good.jpg"]), *(record for record, _ in bad)])
    with pytest.raises(VarprepError, match=r"chats.jsonl line 2: the image 'cut.jpg' .*truncated"):
        varprep.tokenize(path, tokenizer=model, **QUIET)
    varprep.tokenize(path, tokenizer=model, on_bad_record="skip", output=tmp_path / "out", **QUIET)
    skipped = map(json.loads, (tmp_path / "out/.provenance/skipped.jsonl").read_text().splitlines())
    assert [entry["reason"] for entry in skipped] == [reason for _, reason in bad]
    assert stored_images(tmp_path / "out") == len(whole)


def test_a_mark_without_any_image_is_refused_unless_it_is_part_of_a_sentence(model):
    with pytest.raises(VarprepError, match="1 <image> mark or image part, and its image column has 0 images"):
        varprep.tokenize([asking("<image>\nwhat is this")], tokenizer=model, **QUIET)
    for record, options in [
        (asking("what is <image> in SVG"), {}),
        (asking("<image>what is this", images=["absent.jpg"]), {"ignore": ["images"]}),
    ]:
        assert "image_ids" not in varprep.tokenize([record], tokenizer=model, **options, **QUIET)[0]


@pytest.mark.parametrize("column", ["image", "file_name", "path"])
def test_a_caption_is_refused_with_the_flags_that_train_it(model, tmp_path, column):
    (tmp_path / "a.jpg").write_bytes(picture())
    path = jsonl(tmp_path / "captions.jsonl", [{"text": "a red circle", column: "a.jpg"}])
    with pytest.raises(
        VarprepError, match=r"--prompt-format 'Describe the image\.' --completion-column text --as-chat"
    ):
        varprep.tokenize(path, tokenizer=model, **QUIET)
    flags = {"prompt_format": "Describe the image.", "completion_column": "text", "as_chat": True}
    assert len(varprep.tokenize(path, tokenizer=model, **flags, **QUIET)[0]["image_ids"]) == 1
    assert "input_ids" in varprep.tokenize(path, tokenizer=model, ignore=[column], **QUIET)[0]


def test_marks_and_templates_that_would_misplace_an_image_are_refused(model):
    with pytest.raises(VarprepError, match="marks an image as <image 2>"):
        varprep.tokenize([asking("<image 2> or <image 1>", images=[picture(1), picture(2)])], tokenizer=model)
    with pytest.raises(VarprepError, match=r"doesn't write <\|image_pad\|> for each image"):
        varprep.tokenize([asking("<image>", images=[picture()])], tokenizer=model, chat_template="chatml")


def test_a_typed_image_token_stays_text_or_is_refused(model, processor):
    records = [asking("<image>what is <|image_pad|>", images=[picture()]), asking("and <|image_pad|>")]
    assert len(assert_images_are_whole(varprep.tokenize(records, tokenizer=model, **QUIET), processor)) == 1
    for order in (records, records[::-1]):
        with pytest.raises(VarprepError, match=r"row 1: .*(image tokens|<\|image_pad\|> 2 times)"):
            varprep.tokenize(order, tokenizer=model, special_tokens="parse", **QUIET)


def test_an_image_is_never_trained(chats, model, processor):
    dataset = varprep.tokenize(chats, tokenizer=model, train_on="all", **QUIET)
    for row in varprep.open(dataset):
        assert (row["labels"][1:] < 0).sum() == row["image_lengths"].sum()


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    stage=st.sampled_from(["pack", "pad", "truncate"]),
    is_pairs=st.booleans(),
    rule=st.sampled_from(["truncate", "truncate-prompt", "truncate-left", "turns"]),
    width=st.integers(90, 220),
    layout=st.sampled_from(["rendered", "indexed"]),
)
def test_no_cut_parts_an_image(examples, pairs, processor, tmp_path, stage, is_pairs, rule, width, layout):
    if is_pairs:
        rule, width = rule.replace("turns", "truncate"), width * (2 if stage == "pack" else 1)
    limit = {"max_length" if stage == "truncate" else "seq_len": width}
    saving = {"output": tmp_path / "out", "overwrite": True, "layout": layout}
    dataset = getattr(varprep, stage)(pairs if is_pairs else examples, overflow=rule, **limit, **saving, **QUIET)
    assert stored_images(tmp_path / "out") == sum(map(len, set(assert_images_are_whole(dataset, processor))))
    assert varprep.verify(dataset, workers=1)["problems"] == []


def test_the_error_for_a_long_pair_advises_the_rule_that_keeps_its_images(pairs):
    with pytest.raises(varprep.VarprepError, match=r"pass --overflow truncate\.$"):
        varprep.pad(pairs, seq_len=90, overflow="error", **QUIET)


def test_a_dataset_holds_each_image_once_in_every_layout(chats, model, processor, tmp_path):
    own = tmp_path / "own"
    own.mkdir()
    originals = [Path(path).read_bytes() for record in chats for path in record["images"]]
    moved = [record | {"images": [shutil.copy(path, own) for path in record["images"]]} for record in chats]
    jsonl(own / "chats.jsonl", moved * 2)
    command = f"{sys.executable} -m varprep"
    pipeline = f"{command} tokenize own/chats.jsonl --tokenizer {model} -q"
    pipeline += f" | {command} pack --seq-len 512 -q --layout indexed -o rows"
    subprocess.run(["bash", "-o", "pipefail", "-c", pipeline], cwd=tmp_path, check=True)
    assert varprep.verify(tmp_path / "rows", source="all", input=[own / "chats.jsonl"], workers=1)["problems"] == []
    vision_families.draw(*Image.open(first := moved[0]["images"][0]).size, seed=99).save(first)
    assert "other ids or images" in str(varprep.verify(tmp_path / "rows", source="all", workers=1)["problems"])
    shutil.rmtree(own)

    runs = {
        layout: varprep.repeat_epochs(
            tmp_path / "rows", epochs=3, layout=layout, output=tmp_path / layout, shard_size=20_000, **QUIET
        )
        for layout in ("rendered", "indexed", "linked")
    }
    assert [stored_images(tmp_path / layout) for layout in runs] == [sum(map(len, originals))] * 2 + [0]
    assert rows_of(runs["rendered"]) == rows_of(runs["indexed"]) == rows_of(runs["linked"])
    assert sorted(assert_images_are_whole(runs["linked"], processor)) == sorted(originals * 6)
    pipeline = f"{command} filter linked --where true -q | {command} convert -q --shard-size 20000 -o converted"
    subprocess.run(["bash", "-o", "pipefail", "-c", pipeline], cwd=tmp_path, check=True)
    for path in (tmp_path / "rendered/.images").iterdir():
        assert path.read_bytes() == (tmp_path / "converted/.images" / path.name).read_bytes()
    for run in runs.values():
        result = varprep.verify(run, workers=1)
        assert (result["problems"], result["images"]) == ([], len(originals))

    damaged = next((tmp_path / "rendered/.images").glob("*.images"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert "does not match its checksum" in str(varprep.verify(runs["rendered"], workers=1)["problems"])
    with pytest.raises(VarprepError, match="is missing or damaged"):
        assert_images_are_whole(runs["rendered"], processor)


def test_an_image_that_changes_before_the_dataset_is_saved_is_noticed(model, tmp_path):
    (tmp_path / "a.jpg").write_bytes(picture(1))
    dataset = varprep.tokenize([asking("<image>", images=[str(tmp_path / "a.jpg")])], tokenizer=model, **QUIET)
    (tmp_path / "a.jpg").write_bytes(picture(2))
    with pytest.raises(VarprepError, match=r"a\.jpg is gone or has changed"):
        dataset.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_verify_decodes_what_the_headers_let_through(model, tmp_path):
    """The checksums of this PNG's chunks are right, and what they hold is no picture. The JPEG is cut."""
    data = picture(format="PNG")
    start = data.index(b"IDAT")
    size = int.from_bytes(data[start - 4 : start], "big")
    chunk = b"IDAT" + bytes(size)
    data = data[:start] + chunk + zlib.crc32(chunk).to_bytes(4, "big") + data[start + size + 8 :]
    for damaged in (data, picture(format="JPEG")[:-40] + b"\xff\xd9"):
        dataset = varprep.tokenize([asking("hello"), asking("<image>", images=[damaged])], tokenizer=model, **QUIET)
        (problem,) = varprep.verify(dataset, workers=1)["problems"]
        assert (problem["check"], problem["line"]) == ("images", 2) and "can't be decoded" in problem["message"]


def test_the_same_words_about_another_image_are_another_example(model):
    words = "what is in this picture, and is the red circle one or two of the green and blue squares"
    records = [asking(f"<image>{words}", images=[picture(seed)]) for seed in range(20)]
    twice = varprep.tokenize(records * 2, tokenizer=model, **QUIET)
    cut = varprep.truncate(twice, max_length=len(twice[0]["multimodal_input_ids"]) - 1, **QUIET)
    for dataset in (twice, cut):
        for options in ({}, {"by": "prompt"}, {"near": 0.8}):
            assert len(varprep.dedup(dataset, **options, **QUIET)) == 20
    other_answers = [record | {"messages": [record["messages"][0], ANSWER | {"content": "no"}]} for record in records]
    parted = varprep.split(varprep.tokenize(records + other_answers, tokenizer=model, **QUIET), validation=10, **QUIET)
    train, validation = ({row["image_ids"][0] for row in rows_of(parted, name)} for name in ("train", "validation"))
    assert (len(train), len(validation)) == (15, 5) and not train & validation
    result = varprep.verify(parted, workers=1)
    assert (result["problems"], result["in_both_splits"], result["prompts_in_both_splits"]) == ([], 0, 0)


def test_text_and_images_mix_and_join(chats, examples, model, processor, tmp_path):
    text = varprep.tokenize([{"text": f"red circle {number}"} for number in range(50)], tokenizer=model, **QUIET)
    mixed = varprep.pack(varprep.mix([text, examples], weights=[1, 3], **QUIET), seq_len=512, **QUIET)
    run = varprep.repeat_epochs(mixed, epochs=2, output=tmp_path / "run", **QUIET)
    assert assert_images_are_whole(run, processor) and varprep.verify(run, workers=1)["problems"] == []

    path = jsonl(tmp_path / "chats.jsonl", chats)
    parts = [varprep.tokenize(path, tokenizer=model, part=f"{n}/2", output=tmp_path / f"{n}", **QUIET) for n in (0, 1)]
    assert rows_of(varprep.join(parts, output=tmp_path / "joined", **QUIET)) == rows_of(examples)

    smaller = varprep.tokenize(chats, tokenizer=model, processor_arg={"max_pixels": 900}, **QUIET)
    with pytest.raises(VarprepError, match="counted with different settings"):
        varprep.mix([examples, smaller], **QUIET)


def test_what_would_lose_the_images_refuses_them(examples, tmp_path):
    for target in ("llama-factory", "torchtune", "axolotl"):
        with pytest.raises(UsageError, match="without their images"):
            varprep.pad(examples, seq_len=512, target=target, **QUIET)
    with pytest.raises(UsageError, match="two different images"):
        varprep.pack(examples, seq_len=512, share_prefixes=True, **QUIET)
    with pytest.raises(UsageError, match="no place for images"):
        varprep.export(examples, to="parquet", output=tmp_path / "out", **QUIET)


def test_ranks_get_about_as_many_patches(examples):
    def imbalance(balance_steps):
        rows = varprep.pad(examples, seq_len=512, **QUIET)
        run = varprep.repeat_epochs(rows, epochs=4, world_size=2, grad_accum=8, balance_steps=balance_steps, **QUIET)
        loads = np.array([row["image_lengths"].sum() for row in varprep.open(run)]).reshape(-1, 8, 2).sum(axis=1)
        return (loads.max(axis=1) / loads.mean(axis=1)).mean()

    assert imbalance(1) < 1.06 and imbalance(0) > 1.15


def test_a_recipe_notices_that_an_image_has_changed(model, tmp_path):
    (tmp_path / "a.jpg").write_bytes(picture(1))
    jsonl(tmp_path / "chats.jsonl", [asking("<image>", images=["a.jpg"])])
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps({"inputs": [{"path": "chats.jsonl"}], "tokenizer": str(model), "output": "out"}))

    def run():
        result = varprep.run(recipe, cache_dir=tmp_path / "cache", overwrite=True, json=True, **QUIET)
        reader = varprep.open(tmp_path / "out")
        return result["up_to_date"], reader.image_bytes(reader[0]["image_ids"][0])

    assert [run(), run()] == [(False, picture(1)), (True, picture(1))]
    (tmp_path / "a.jpg").write_bytes(picture(2))
    assert run() == (False, picture(2))
