"""A split as a `datasets.Dataset`."""

import os
from typing import Any

import pyarrow as pa

from varprep.base import digests, files, words
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import Contents
from varprep.model.manifest import read_manifest
from varprep.options.job import RENDERED
from varprep.runtime.resources import Resources
from varprep.store.describe import describe
from varprep.store.load import load
from varprep.store.save import rendered
from varprep.store.shards import plan_key


def to_datasets(held: str | Contents, split: str, resources: Resources) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise VarprepError("`to_datasets` needs the package datasets. Run `pip install datasets`.") from error
    manifest = read_manifest(held) if isinstance(held, str) else describe(held)
    if split not in manifest.splits:
        raise UsageError(f"this dataset has no split {split!r}. Ask for {words.either(map(repr, manifest.splits))}.")
    if isinstance(held, str) and manifest.layout == RENDERED and not files.is_url(held):
        return datasets.load_from_disk(os.path.join(held, split))
    rows = (load(held, resources) if isinstance(held, str) else held).splits[split]
    table = pa.Table.from_batches([rendered(batch, manifest) for batch in rows.batches(unit=manifest.row_group)])
    return datasets.Dataset(table, fingerprint=digests.of_values(plan_key(rows, manifest), split)[:16])
