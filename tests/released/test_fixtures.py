"""Datasets that released versions wrote. `inputs` beside them holds the records that each was made from."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

import varprep
from tests.samples import manifest, table

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize(
    "folder",
    sorted(path.parent for path in FIXTURES.glob("v*/*/varprep.json")),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_datasets_of_every_released_format_open_whole(tmp_path, folder):
    expected = json.loads(folder.with_suffix(".json").read_text())
    if manifest(folder).get("layout", "rendered") == "rendered":
        assert list(datasets.load_from_disk(folder)["train"]) == expected
    reader = varprep.open(folder)
    assert [
        {name: np.asarray(value).tolist() for name, value in reader[i].items()} for i in range(len(reader))
    ] == expected
    (records,) = (folder.parent / "inputs").glob(f"{folder.name}*")
    assert varprep.verify(folder, source="all", input=records)["problems"] == []
    assert table(varprep.Dataset(str(folder)).save(tmp_path / "again")).to_pylist() == expected


def test_a_changed_input_of_a_released_dataset_is_noticed(tmp_path):
    inputs = shutil.copytree(FIXTURES / "v1/inputs/formats", tmp_path / "inputs")
    (inputs / "comma.csv").write_text((inputs / "comma.csv").read_text().replace("w27", "w28"))
    (problem,) = varprep.verify(FIXTURES / "v1/formats", source=True, input=inputs)["problems"]
    assert "comma.csv line 3: the record gives other ids" in problem["message"]


def test_a_released_run_with_images_has_its_rows_and_their_original_bytes():
    """Without `verify`, which would need Pillow."""
    reader = varprep.open(FIXTURES / "images/run")
    rows = [{name: np.asarray(value).tolist() for name, value in reader[i].items()} for i in range(len(reader))]
    assert rows == json.loads((FIXTURES / "images/run.json").read_text())
    stored = {bytes(reader.image_bytes(image)) for row in rows for image in row["image_ids"]}
    assert stored == {path.read_bytes() for path in (FIXTURES / "images/inputs").glob("*.png")}
