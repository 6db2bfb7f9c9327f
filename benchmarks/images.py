"""The section `images`: chats about generated JPEGs, with the processors of Qwen2.5-VL and SmolVLM.

As a program, in the peers' environment, it writes the pictures, the records and both processors into a folder:

    python benchmarks/images.py FOLDER IMAGES SIZES
"""

import io
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from measure import CommandFailed, clear, row, times_header

import varprep

IMAGES, SIZES, PEER_SAMPLE = 20_000, 2_000, 200
WIDTH, PADDED_BATCH = 8192, 8
HERE = Path(__file__).resolve().parent
QWEN = {
    "processor_class": "Qwen2_5_VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 3136, "longest_edge": 12845056},
}


def write_processors(folder):
    """SmolVLM's is the published one. Qwen2.5-VL's has its class and its template, with SmolLM2's vocabulary."""
    from transformers import AutoProcessor, AutoTokenizer

    AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct").save_pretrained(folder / "SmolVLM")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / "chat_templates/qwen2_5_vl.jinja").read_text()
    tokenizer.save_pretrained(folder / "Qwen2.5-VL")
    (folder / "Qwen2.5-VL/preprocessor_config.json").write_text(json.dumps(QWEN))


def write_records(folder, count, sizes):
    """A picture of each size is encoded once. Its copies differ in a comment, so every file is a distinct image."""
    from PIL import Image

    rng, records = np.random.default_rng(0), [""] * count
    (folder / "pictures").mkdir()
    for first, cell in enumerate(rng.choice(900 * 900, sizes, replace=False).tolist()):
        size, encoded = (200 + cell // 900, 200 + cell % 900), io.BytesIO()
        noise = rng.integers(256, size=(size[1] // 12, size[0] // 12, 3), dtype=np.uint8)
        Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC).save(encoded, "JPEG")
        jpeg = encoded.getvalue()
        for number in range(first, count, sizes):
            name, comment = f"pictures/{number}.jpg", b"\xff\xfe\x00\x0a%08d" % number
            (folder / name).write_bytes(jpeg[:2] + comment + jpeg[2:])
            answer = " ".join(f"Spot {spot} is bright." for spot in rng.integers(1000, size=rng.integers(1, 30)))
            question = [{"type": "image"}, {"type": "text", "text": f"Describe picture {number}."}]
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": [{"type": "text", "text": answer}]},
            ]
            records[number] = json.dumps({"messages": messages, "images": [name]}) + "\n"
    (folder / "all.jsonl").write_text("".join(records))
    (folder / "quarter.jsonl").write_text("".join(records[: count // 4]))


def _padded_fill(lengths):
    """Of batches in the records' order, which is random, each padded to its longest."""
    batches = lengths[: len(lengths) // PADDED_BATCH * PADDED_BATCH].reshape(-1, PADDED_BATCH)
    return batches.sum() / (PADDED_BATCH * batches.max(1).sum())


def _bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _measure(bench, home, model):
    command, out, count = bench.peers / "varprep", bench.work / "out", bench.sized(IMAGES)
    tokenize, pack = f"{command} tokenize --tokenizer {home / model}", f"{command} pack --seq-len {WIDTH}"
    whole, quarter, peer = f"{model}: pipeline", f"{model}: pipeline, a quarter", f"{model}: datasets.map"
    bench.time({quarter: f"{tokenize} {home}/quarter.jsonl | {pack} -o out"})
    bench.time({whole: f"{tokenize} {home}/all.jsonl | {pack} -o out"}, 3)
    fill, sampled = varprep.stats(out)["fill"], bench.sized(PEER_SAMPLE)
    program = f"{bench.peers}/python {HERE}/peers/datasets_images.py"
    sample = bench.reported(f"{program} {home}/all.jsonl {home / model} {sampled}", 1)
    peer_seconds = sample["seconds"] * count / sampled
    row(f"{peer}, scaled from {sampled:,} records", f"{peer_seconds:.2f} s", "", "")
    bench.ratio("speed", f"{peer} ÷ pipeline", peer_seconds, bench.seconds(whole), " s", least=30)
    peaks = bench.results[whole].largest_mb, bench.results[quarter].largest_mb
    bench.ratio("memory", "all the images ÷ a quarter of them", *peaks, " MB", most=1.25)
    bench.figure("training", "images: fill of packed rows, %", 100 * fill, least=98)

    clear(bench.work / "examples")
    bench.once(f"{tokenize} {home}/all.jsonl -o examples")
    lengths = np.array([example["length"] for example in varprep.open(bench.work / "examples")])
    if lengths[:sampled].sum() != sample["tokens"]:
        raise CommandFailed("varprep and the processor gave different numbers of tokens")
    bench.figure("training", f"{model}: fill of padded batches of {PADDED_BATCH}, %", 100 * _padded_fill(lengths))
    bench.once(f"{pack} examples | {command} repeat-epochs --epochs 3 --layout indexed -o out")
    stored = _bytes_in(out) / _bytes_in(home / "pictures")
    bench.figure("disk", "three indexed epochs ÷ the images' bytes", stored, most=1.2)


def images(bench):
    home = bench.work / "images"
    clear(home)
    bench.once(f"{bench.peers}/python {__file__} {home} {bench.sized(IMAGES)} {bench.sized(SIZES)}")
    times_header()
    for model in ("Qwen2.5-VL", "SmolVLM"):
        _measure(bench, home, model)
    clear(home)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    write_processors(target)
    write_records(target, int(sys.argv[2]), int(sys.argv[3]))
