"""Images from and to moto's S3 server. transformers is not installed here, so a stand-in counts their tokens."""

import io
import json
import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

import varprep
from tests import samples
from tests.scale.test_s3 import bucket, front, server  # noqa: F401
from varprep.encode.images import image_rules
from varprep.errors import VarprepError
from varprep.model.manifest import ImageSettings

# ruff: noqa: F811

TEMPLATE = (
    "<s>{% for message in messages %}<{{ message.role }}> {% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<unk>' }} {% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


class OneTokenForEachColumn:
    image_token, library, call_arguments, counting_arguments = "<unk>", "none", {}, {}
    settings = ImageSettings("StandIn", {}, (0,), "")
    tokenizer = SimpleNamespace(convert_ids_to_tokens=lambda ids: ["<unk>"])
    image_processor = None
    processor = property(lambda self: self)

    def __call__(self, images, **options):
        widths = [image.width for image in images[0]]
        written = [{"replacement": "<unk>" * width} for width in widths]
        return {"input_ids": [[0] * sum(widths)], "text_replacement_offsets": [written]}


@pytest.fixture
def model(tmp_path, monkeypatch):
    folder = shutil.copytree(samples.tiny_tokenizer(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "StandIn"}')
    monkeypatch.setattr(image_rules, "load_for_counting", lambda *arguments, **options: OneTokenForEachColumn())
    return folder


def chat(path):
    return {
        "messages": [{"role": "user", "content": "w1 <image>"}, {"role": "assistant", "content": "w2"}],
        "image": path,
    }


def test_images_are_read_from_a_bucket_and_stored_in_one(model, bucket):
    pictures = {}
    for width in range(1, 21):
        Image.new("RGB", (width, 5)).save(file := io.BytesIO(), "PNG")
        bucket.put(f"data/pictures/{width}.png", pictures.setdefault(width, file.getvalue()))
    bucket.put("data/chats.jsonl", "\n".join(json.dumps(chat(f"pictures/{width}.png")) for width in pictures).encode())
    remote = {"temp_dir": f"{bucket.url}/scratch", "shard_size": 1000, "quiet": True}
    rows = varprep.pack(varprep.tokenize(f"{bucket.url}/data/chats.jsonl", tokenizer=model, **remote), seq_len=64)
    rows.save(f"{bucket.url}/rendered", **remote)
    rows.save(f"{bucket.url}/indexed", layout="indexed", **remote)
    varprep.repeat_epochs(f"{bucket.url}/indexed", epochs=1, layout="linked", output=f"{bucket.url}/linked", **remote)
    for layout in ("rendered", "indexed", "linked"):
        reader = varprep.open(f"{bucket.url}/{layout}")
        listed = [pair for row in reader for pair in zip(row["image_lengths"], row["image_ids"], strict=True)]
        assert {width: reader.image_bytes(image) for width, image in listed} == pictures
    result = varprep.verify(f"{bucket.url}/linked", source="all")
    assert (result["problems"], result["images"]) == ([], 20)


@pytest.mark.parametrize("path", ["../../another-bucket/a.png", "s3://another-bucket/a.png"])
def test_a_record_reaches_no_other_bucket(path, model, bucket):
    bucket.put("data/chats.jsonl", json.dumps(chat(path)).encode())
    with pytest.raises(VarprepError, match="varprep fetches none that a record names"):
        varprep.tokenize(f"{bucket.url}/data/chats.jsonl", tokenizer=model)
