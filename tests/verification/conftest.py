"""Good datasets, and the means to damage a copy of one and make its checksums right again."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import xxhash

import varprep
from tests import samples
from varprep.model.manifest import Manifest
from varprep.store.loader_files import loader_files


@dataclasses.dataclass
class Copy:
    folder: Path

    @property
    def manifest(self):
        return samples.manifest(self.folder)

    def shard(self, number=0, split="train", part="data"):
        return self.manifest["splits"][split]["shards"][number][part]["path"]

    def table(self, number=0, split="train", part="data"):
        return pa.ipc.open_stream((self.folder / self.shard(number, split, part)).read_bytes()).read_all()

    def rows(self, number=0, split="train"):
        return self.table(number, split).to_pylist()

    def pieces(self, number=0, split="train"):
        return self.table(number, split, "provenance").to_pylist()

    def write(self, table, number=0, split="train", part="data"):
        options = pa.ipc.IpcWriteOptions(compression=self.manifest["compression"])
        with pa.ipc.new_stream(self.folder / self.shard(number, split, part), table.schema, options=options) as writer:
            writer.write_table(table.combine_chunks())
        self.reseal()

    def edit(self, change, number=0, split="train", part="data"):
        """`change` alters the list of a shard's rows, or of its pieces, in place."""
        table = self.table(number, split, part)
        change(rows := table.to_pylist())
        self.write(pa.Table.from_pylist(rows, table.schema), number, split, part)

    def set(self, row, cell, number=0, split="train", **values):
        def change(rows):
            for column, value in values.items():
                rows[row][column][cell] = value

        self.edit(change, number, split)

    def declare(self, change):
        change(manifest := self.manifest)
        (self.folder / "varprep.json").write_text(json.dumps(manifest))

    def checksum(self):
        def change(manifest):
            shards = [shard for split in manifest["splits"].values() for shard in split["shards"]]
            for stored in [*(s[part] for s in shards for part in ("data", "provenance")), *manifest["other_files"]]:
                data = (self.folder / stored["path"]).read_bytes()
                stored.update(size=len(data), checksum=xxhash.xxh3_128_hexdigest(data))

        self.declare(change)

    def reseal(self):
        """As if the writer had made what is there now."""
        self.checksum()
        for name, data in loader_files(Manifest.from_json(json.dumps(self.manifest), ""), "").items():
            (self.folder / name).write_bytes(data)
        self.checksum()

    def verify(self, **options):
        return varprep.verify(self.folder, **{"workers": 1} | options)

    def problem(self, **options):
        result = self.verify(**options)
        assert not result["ok"]
        return result["problems"][0]

    def place(self, **options):
        """The first problem's check, the number of its shard, and its row there."""
        problem = self.problem(**options)
        assert not problem["shard"] or problem["message"].startswith(problem["shard"])
        return problem["check"], problem["shard"] and int(problem["shard"].split("-")[1]), problem["row"]


@pytest.fixture(scope="session")
def _built():
    return {}


@pytest.fixture
def build(_built, tmp_path_factory, tmp_path):
    """`build(records, ("pack", {...}), ...)` gives a copy of a dataset that is made once, and that verifies."""
    numbers = itertools.count()

    def copy(records, *stages, tokenize=None, **storage):
        key = repr((records, stages, tokenize, storage))
        if key not in _built:
            home = tmp_path_factory.mktemp("good")
            path = samples.write_jsonl(home / "records.jsonl", records)
            dataset = varprep.tokenize(path, tokenizer=samples.tiny_tokenizer(), workers=1, **tokenize or {})
            for name, options in stages:
                dataset = getattr(varprep, name)([dataset] * 2 if name == "mix" else dataset, workers=1, **options)
            _built[key] = dataset.save(home / "dataset", workers=1, **storage)
            assert varprep.verify(_built[key], workers=1)["problems"] == []
        return Copy(Path(shutil.copytree(_built[key], tmp_path / f"copy{next(numbers)}")))

    return copy
