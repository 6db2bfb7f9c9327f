"""A split as a `datasets.Dataset`."""

import os
from typing import Any

import pyarrow as pa

from varprep.base import digests, files, words
from varprep.errors import UsageError, VarprepError
from varprep.runtime.resources import Resources
from varprep.store.rendered.rendered_store import RenderedStore
from varprep.store.shard_writer import plan_key
from varprep.store.store import Store
from varprep.targets.rendering import render


def to_datasets(store: Store, split: str, resources: Resources) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise VarprepError("`to_datasets` needs the package datasets. Run `pip install datasets`.") from error
    manifest = store.manifest
    if split not in manifest.splits:
        raise UsageError(f"this dataset has no split {split!r}. Ask for {words.either(map(repr, manifest.splits))}.")
    if isinstance(store, RenderedStore) and not files.is_url(store.location):
        return datasets.load_from_disk(os.path.join(store.location, split))
    rows = store.load(resources).splits[split]
    table = pa.Table.from_batches([render(batch, manifest) for batch in rows.batches(unit=manifest.row_group)])
    return datasets.Dataset(table, fingerprint=digests.of_values(plan_key(rows, manifest), split)[:16])
