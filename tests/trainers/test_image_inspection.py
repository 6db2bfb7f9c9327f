"""`stats`, `show` and `report` on images. The oracle is the records, their files and the model's processor."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image

import varprep
from tests.trainers import vision_families
from varprep.inspection.stats_text import as_text

QUIET = {"quiet": True, "workers": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision_families.save_processor("llava_next", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """The last has the first one's image."""
    chats = vision_families.chats(tmp_path_factory.mktemp("pictures"), [1, 0, 3, 0, 1])
    return [*chats[:-1], chats[-1] | {"images": chats[0]["images"]}]


@pytest.fixture(scope="module")
def examples(records, model):
    return varprep.tokenize(records, tokenizer=model, **QUIET)


@pytest.mark.parametrize("layout", ["rendered", "indexed"])
def test_stats_gives_the_images_and_their_share_of_the_tokens(examples, records, model, layout, tmp_path):
    processor = vision_families.load_processor(model)
    ids = [token for record in records for token in vision_families.processed(processor, record)["input_ids"][0]]
    tokens = ids.count(processor.image_token_id)
    rows = varprep.pack(examples, seq_len=256, **QUIET)
    figures = varprep.stats(varprep.repeat_epochs(rows, epochs=2, layout=layout, output=tmp_path / "run", **QUIET))
    assert (figures["images"], figures["distinct_images"], figures["image_tokens"]) == (10, 4, 2 * tokens)
    assert re.search(rf"images +10  4 distinct; {2 * tokens} tokens, {tokens / len(ids):.1%} of all", as_text(figures))


def test_show_names_each_image_in_its_place(examples, records):
    paths = [Path(path) for record in records for path in record["images"]]
    captions = ["{}, {} x {}".format(path.name, *Image.open(path).size) for path in paths]
    shown = varprep.show(examples, limit=9)
    assert re.findall(r"image +\d+ ┃(.*)", shown) == captions
    assert "<image>" not in shown
    rows = varprep.pack(examples, seq_len=256, **QUIET)
    assert sorted(re.findall(r"image +\d+ ┃(.*)", varprep.show(rows, limit=9))) == sorted(captions)
    pieces = json.loads(varprep.show(examples, limit=9, json=True))["pieces"]
    assert [name for piece in pieces for name in piece["images"]] == [path.name for path in paths]
    assert paths[1].name in varprep.show(examples, limit=9, brief=True)


@pytest.mark.parametrize("stage", ["pack", "pad"])
def test_show_names_a_pairs_image_on_both_sides(records, model, stage):
    *prompt, answer = records[0]["messages"]
    other = {"role": "assistant", "content": "no"}
    pair = {"prompt": prompt, "chosen": [answer], "rejected": [other], "images": records[0]["images"]}
    rows = getattr(varprep, stage)(varprep.tokenize([pair], tokenizer=model, **QUIET), seq_len=256, **QUIET)
    assert varprep.show(rows).count(Path(records[0]["images"][0]).name) == 2


def test_a_report_holds_small_upright_thumbnails_and_a_files_name_stays_text(model, tmp_path):
    path, exif = tmp_path / '"><script>.jpg', Image.Exif()
    exif[0x0112] = 6  # on its side
    Image.new("RGB", (512, 256), "red").save(path, exif=exif)
    messages = [{"role": "user", "content": "<image>what"}, {"role": "assistant", "content": "red"}]
    page = varprep.report(varprep.tokenize([{"messages": messages, "images": [str(path)]}], tokenizer=model, **QUIET))
    in_gallery, in_sample = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', page)
    thumbnail = Image.open(io.BytesIO(base64.b64decode(in_gallery)))
    assert in_gallery == in_sample
    assert thumbnail.size == (64, 128)
    assert thumbnail.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert "img-src data:" in page
    assert "<script" not in page
