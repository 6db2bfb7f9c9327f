"""Chats with images get the ids of the model's own processor, whatever the sizes, rotations and modes."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

import varprep
from tests.trainers import vision_families
from varprep.encode.encoder import make_encoder
from varprep.encode.images.processor import LoadedProcessor
from varprep.encode.tokenizer.loading import load_tokenizer
from varprep.errors import UsageError, VarprepError
from varprep.options.encoding import EncodeOptions

AWKWARD = [(1, 1), (1, 150), (150, 1), (7, 9), (16, 16), (17, 16), (32, 33), (33, 32), (300, 40), (40, 300), (500, 499)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("processors")
    return {family: vision_families.save_processor(family, root / family) for family in vision_families.ALL}


def awkward_images(folder):
    rng, paths = random.Random(0), []
    for number, size in enumerate([*AWKWARD, *((rng.randint(2, 140), rng.randint(2, 140)) for _ in range(50))]):
        picture, exif = vision_families.draw(*size, number), Image.Exif()
        suffix, mode = rng.choice(
            [("jpg", "RGB"), ("jpg", "L"), ("jpg", "CMYK"), ("png", "RGBA"), ("png", "P"), ("png", "1"), ("png", "LA"),
             ("webp", "RGB"), ("gif", "P"), ("bmp", "RGB"), ("tiff", "RGB")]
        )  # fmt: skip
        if orientation := rng.randrange(9):
            exif[0x0112] = orientation
        paths.append(folder / f"{number}.{suffix}")
        picture.convert(mode).save(paths[-1], **({"exif": exif} if orientation else {}))
    return paths


def chat(*parts, answer="a red circle"):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    messages = [
        {"role": "user", "content": content},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    return {"messages": messages, "images": [str(part) for part in parts if not isinstance(part, str)]}


def assert_as_the_processor(dataset, records, processor):
    reader = varprep.open(dataset)
    assert len(reader) == len(records)
    for row, record in zip(reader, records, strict=True):
        expected = vision_families.processed(processor, record, return_tensors=None)["input_ids"][0]
        assert row["multimodal_input_ids"].tolist() == list(expected), record
        assert [reader.image_bytes(image) for image in row["image_ids"]] == [
            Path(path).read_bytes() for path in record["images"]
        ]
        trained = processor.tokenizer.decode(row["labels"][row["labels"] >= 0], skip_special_tokens=True)
        answers = [message["content"][0]["text"] for message in record["messages"] if message["role"] == "assistant"]
        assert "".join(trained.split()) == "".join("".join(answers).split())


@pytest.mark.parametrize("family", vision_families.ALL)
def test_ids_are_the_processors_and_only_answers_are_trained(family, folders, tmp_path):
    paths = awkward_images(tmp_path)
    records = [chat(path, "what is this") for path in paths]
    records += [chat(paths[3]), chat("one\n", paths[4], "\ntwo", paths[8], paths[8], " no"), chat("no picture")]
    records += vision_families.chats(tmp_path, [0, 1, 2, 3, 4])
    dataset = varprep.tokenize(records, tokenizer=folders[family], output=tmp_path / "out", workers=1, quiet=True)
    assert_as_the_processor(dataset, records, vision_families.load_processor(folders[family]))
    assert varprep.verify(dataset, workers=1)["problems"] == []


@pytest.mark.parametrize("family", vision_families.ALL)
def test_a_transparent_image_gives_the_pixels_that_the_processor_makes_of_it(family, folders, tmp_path):
    picture = vision_families.draw(40, 30)
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    paths = [tmp_path / name for name in ("rgba.png", "la.png", "palette.gif")]
    picture.save(paths[0])
    picture.convert("LA").save(paths[1])
    picture.convert("RGB").quantize(4).save(paths[2], transparency=0)
    reader = varprep.open(varprep.tokenize([chat(*paths, "what")], tokenizer=folders[family], workers=1, quiet=True))
    process = vision_families.load_processor(folders[family]).image_processor
    ours, theirs = list(map(reader.image, reader[0]["image_ids"])), list(map(Image.open, paths))
    assert np.array_equal(process([ours])["pixel_values"], process([theirs])["pixel_values"])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
        ("qwen2_5_vl", {"max_pixels": 32 * 32}),
        ("smolvlm", {"do_image_splitting": False}),
        ("smolvlm", {"do_resize": False}),
    ],
)
def test_the_processors_settings_are_obeyed(family, settings, folders, tmp_path):
    records = [chat("what is", path, "this") for path in awkward_images(tmp_path)]
    dataset = varprep.tokenize(records, tokenizer=folders[family], processor_arg=settings, workers=1, quiet=True)
    assert_as_the_processor(dataset, records, vision_families.load_processor(folders[family], **settings))


def test_a_setting_that_the_processor_would_ignore_is_refused(folders, tmp_path):
    records = vision_families.chats(tmp_path, [1])
    with pytest.raises(UsageError, match=r"max_pixel: Qwen2_5_VLProcessor has no such setting.*max_pixels"):
        varprep.tokenize(records, tokenizer=folders["qwen2_5_vl"], processor_arg={"max_pixel": 1000})
    with pytest.raises(VarprepError, match="Check --processor-arg"):
        varprep.tokenize(
            records, tokenizer=folders["qwen2_5_vl"], processor_arg={"patch_size": 0}, on_bad_record="skip"
        )


def test_a_wrong_value_of_a_setting_is_not_blamed_on_an_image(folders, tmp_path):
    records, settings = vision_families.chats(tmp_path, [0, 1]), {"do_image_splitting": "no"}
    with pytest.raises(VarprepError, match="Check --processor-arg"):
        varprep.tokenize(records, tokenizer=folders["smolvlm"], processor_arg=settings, on_bad_record="skip")


def test_an_encoder_can_be_sent_to_a_worker_that_has_the_same_transformers(folders, tmp_path, monkeypatch):
    records, options = vision_families.chats(tmp_path, [1, 2]), EncodeOptions(tokenizer=str(folders["qwen2_5_vl"]))
    encoder = make_encoder(records, load_tokenizer(options), options)
    sent = pickle.dumps(encoder)
    assert np.array_equal(pickle.loads(sent).encode(records).ids, encoder.encode(records).ids)
    monkeypatch.setattr(LoadedProcessor, "library", "transformers 4.0")
    with pytest.raises(VarprepError, match=r"a worker has transformers 4\.0, not transformers 5"):
        pickle.loads(sent).encode(records)


def test_a_size_that_the_processor_refuses_is_a_bad_record(folders, tmp_path):
    vision_families.draw(900, 2).save(tmp_path / "strip.png")
    with pytest.raises(VarprepError, match=r"row 1: the image 'strip.png' has 900 x 2 pixels, which the processor ref"):
        varprep.tokenize([chat(tmp_path / "strip.png", "what")], tokenizer=folders["qwen2_5_vl"])


def test_the_processors_own_template_is_used_once_any_file_has_images(folders, tmp_path):
    """As on the Hub, LLaVA-NeXT's tokenizer has its language model's template, and its processor another."""
    folder = vision_families.save_processor("llava_next", tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}")
    records = vision_families.chats(tmp_path, [0, 0, 1])
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": r["messages"]}) + "\n" for r in records[:2]))
    (tmp_path / "b.jsonl").write_text(json.dumps(records[2]))
    dataset = varprep.tokenize([tmp_path / "a.jsonl", tmp_path / "b.jsonl"], tokenizer=folder, quiet=True)
    assert_as_the_processor(dataset, records, vision_families.load_processor(folder))

    text, with_image = (varprep.tokenize(tmp_path / name, tokenizer=folder) for name in ("a.jsonl", "b.jsonl"))
    with pytest.raises(VarprepError, match=r"a.jsonl were written as the tokenizer does.*--with-images"):
        varprep.mix([text, with_image])
    text = varprep.tokenize(tmp_path / "a.jsonl", tokenizer=folder, with_images=True)
    assert_as_the_processor(varprep.mix([text, with_image]), records, vision_families.load_processor(folder))

    late = [*[records[0]] * 1000, records[2]]
    with pytest.raises(VarprepError, match=r"row 1001: this record has an image.*--with-images"):
        varprep.tokenize(late, tokenizer=folder)
    assert len(varprep.tokenize(late, tokenizer=folder, with_images=True, quiet=True)) == 1001


def test_white_space_before_a_number_is_split_as_the_processor_splits_it_and_not_as_the_file_says(tmp_path):
    records = [chat(awkward_images(tmp_path)[4], "count:\n\n1.  2 red")]
    dataset = varprep.tokenize(records, tokenizer=vision_families.SMOLVLM, output=tmp_path / "out", quiet=True)
    assert_as_the_processor(dataset, records, transformers.AutoProcessor.from_pretrained(vision_families.SMOLVLM))
