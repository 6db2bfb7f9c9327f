"""Looking at a dataset takes memory for a shard and a chunk, however many pieces there are."""

import re

import pytest

import varprep
from tests.memory import measured_twice_if_it_fails, peak_bytes
from tests.samples import chats, pairs, texts, tiny_tokenizer, write_jsonl
from varprep.base import large
from varprep.inspection import opened

SMALL, LARGE = 10_000, 50_000
LOOKS = {
    "verify": lambda dataset: varprep.verify(dataset, memory=1, workers=1),
    "stats": varprep.stats,
    "report": varprep.report,
    "show": lambda dataset: varprep.show(dataset, rows="7"),
}


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """Examples and two epochs of them, at two sizes. Some are split, so that their pieces must be matched up."""
    folder = tmp_path_factory.mktemp("sized")
    for count in (SMALL, LARGE):
        path = write_jsonl(
            folder / f"{count}.jsonl", [{"input_ids": [5, 6, 7, 8, 9][: 2 + n % 4]} for n in range(count)]
        )
        examples = varprep.tokenize(path, tokenizer=tiny_tokenizer(), workers=1)
        examples.save(folder / f"examples-{count}", shard_size="30KB", workers=1)
        rows = varprep.pack(varprep.split(examples, validation=0.1), seq_len=32, strategy="concat")
        run = varprep.repeat_epochs(rows, epochs=2, world_size=2)
        run.save(folder / f"run-{count}", layout="indexed", shard_size="500KB", workers=1)
    return folder


@pytest.mark.parametrize(
    ("look", "kind"), [(look, "run") for look in LOOKS] + [("verify", "examples"), ("stats", "examples")]
)
@measured_twice_if_it_fails
def test_five_times_the_pieces_take_no_more_memory(sized, monkeypatch, look, kind):
    monkeypatch.setattr(large, "CHUNK", 2000)
    monkeypatch.setattr(large, "SMALLEST_FILE", 4000)
    monkeypatch.setattr(opened, "MEMORY", 1)
    monkeypatch.setattr("varprep.base.machine.cores", lambda: 1)
    LOOKS[look](sized / f"{kind}-{SMALL}")  # imports are no part of it
    small, big = (peak_bytes(lambda n=count: LOOKS[look](sized / f"{kind}-{n}")) for count in (SMALL, LARGE))
    assert big - small < 6 * (LARGE - SMALL)  # the manifest's list of shards; one more column would take 8 bytes


def _tokenized(folder, name, records):
    return varprep.tokenize(write_jsonl(folder / f"{name}.jsonl", records), tokenizer=tiny_tokenizer(), workers=1)


def _phases(folder):
    """A blend that repeats a source, continued at another width."""
    sources = [_tokenized(folder, "web", texts(60)), _tokenized(folder, "math", texts(12, seed=1))]
    runs = []
    for width, size in ((16, 2), (32, 1)):
        blend = varprep.mix(sources, weights=[1, 1], tokens=1200, after=runs)
        run = varprep.repeat_epochs(varprep.pack(blend, seq_len=width), epochs=1, world_size=2, batch_size=size)
        runs.append(run.save(folder / f"run-{width}").path)
    return varprep.join(runs)


def _continued(folder):
    _phases(folder)
    return folder / "run-32"


def _sorted_pairs(folder):
    return varprep.sort(_tokenized(folder, "pairs", pairs(40)))


def _chats(folder):
    return varprep.split(_tokenized(folder, "chats", chats(60)), validation=5)


@pytest.mark.parametrize("make", [_phases, _continued, _sorted_pairs, _chats])
def test_the_figures_dont_depend_on_shards_or_memory(tmp_path, monkeypatch, request, make):
    def looks(dataset):
        result = varprep.verify(dataset, memory=opened.MEMORY, workers=1, source="all")
        assert result["problems"] == []
        drawn = re.findall(r'<path [^>]*d="([^"]*)"', varprep.report(dataset))
        assert drawn
        return varprep.stats(dataset) | {"trainer_settings": None}, drawn, result | {"splits": None}

    dataset = make(tmp_path)
    whole = looks(varprep.convert(dataset, output=tmp_path / "one"))
    varprep.convert(dataset, output=tmp_path / "many", layout="indexed", shard_size="4KB")
    request.getfixturevalue("tiny_chunks")
    monkeypatch.setattr(opened, "MEMORY", 1)
    assert looks(tmp_path / "many") == whole
    assert varprep.stats(dataset) | {"trainer_settings": None} == whole[0]
