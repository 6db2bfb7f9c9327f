"""The indexed and linked layouts: token files are checked whole, and a plan is rendered and checked as rows."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from varprep.base import files
from varprep.base.arrays import total
from varprep.errors import VarprepError
from varprep.model.ledger import Count, Ledger
from varprep.model.manifest import Manifest, Shard
from varprep.model.tokens import Tokens
from varprep.runtime.resources import Resources
from varprep.store import folder, provenance
from varprep.store.indexed import placing, plan
from varprep.store.indexed.token_files import StoredTokens
from varprep.store.save import rendered
from varprep.verification.problems import Problem, UnreadableError


def check_store(location: str, manifest: Manifest, resources: Resources) -> tuple[Tokens | None, list[Problem]]:
    """The dataset's tokens, if it has token files and they are sound."""
    if not manifest.token_files:
        return None, []
    try:
        tokens = placing.open_store(location, manifest)
        faults = list(resources.executor.map(_fault_of, [s for s in tokens.buffers if isinstance(s, StoredTokens)]))
        left = [p.pieces.count() for s in manifest.unscheduled for p in plan.read(location, manifest, s, tokens)]
    except files.StoreError:
        raise
    except VarprepError as error:
        return None, [Problem("files", str(error).rstrip("."))]
    if left and sum(left, Count()) != manifest.splits["train"].ledger.unscheduled:
        faults.append("the unscheduled pieces are not those that the ledger counts")
    problems = [Problem("checksum", fault) for fault in faults if fault]
    return None if problems else tokens, problems


def _fault_of(stored: StoredTokens) -> str | None:
    try:
        (record,) = folder.read_batches(stored.folder, stored.file.data)
        folder.read_stored(stored.folder, stored.file.checksums)
    except files.StoreError:
        raise
    except VarprepError as error:
        return str(error).rstrip(".")
    if len(record) != len(stored) or record.schema.names != [channel.name for channel in stored.file.channels]:
        return f"{files.redact(stored.path)} holds other tokens than the manifest says"
    return None


def batches(
    location: str, manifest: Manifest, shard: Shard, tokens: Tokens, origins: Iterator[pa.RecordBatch]
) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    """A plan's rows as a reader would render them, each batch with its part of the provenance."""
    try:
        for placed, origin in plan.beside_provenance(location, manifest, shard, tokens, origins):
            rows = provenance.joined([placed], tokens, Ledger(), manifest).replace(first_row=placed.first_row)
            entry = 0
            for batch in rows.batches(unit=manifest.row_group):
                entries = total(np.maximum(batch.counts, 1))
                yield rendered(batch, manifest), origin.slice(entry, entries)
                entry += entries
    except files.StoreError:
        raise
    except VarprepError as error:
        raise UnreadableError("provenance", str(error).rstrip(".")) from None
    except (ValueError, IndexError):
        raise UnreadableError("shape", "its plan puts more in a row than fits") from None
