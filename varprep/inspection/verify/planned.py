"""The indexed and linked layouts: token files are checked whole, and a plan is rendered and checked as rows."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from varprep.base import arrow, files
from varprep.data.manifest import Manifest, Shard
from varprep.data.pieces import Pieces
from varprep.data.tokens import Tokens
from varprep.errors import VarprepError
from varprep.formats import folder
from varprep.formats.indexed import plan, store
from varprep.formats.indexed.token_files import StoredTokens
from varprep.formats.save import rendered
from varprep.inspection.verify.problems import Problem, UnreadableError
from varprep.runtime.resources import Resources


def check_store(location: str, manifest: Manifest, resources: Resources) -> tuple[Tokens | None, list[Problem]]:
    """The dataset's tokens, if it has token files and they are sound."""
    if not manifest.token_files:
        return None, []
    try:
        tokens = store.open_store(location, manifest)
        faults = list(resources.executor.map(_fault_of, [s for s in tokens.segments if isinstance(s, StoredTokens)]))
        left = [p.pieces for s in manifest.unscheduled for p in plan.read(location, manifest, s, tokens)]
    except files.StoreError:
        raise
    except VarprepError as error:
        return None, [Problem("files", str(error).rstrip("."))]
    if left and Pieces.join(left).count() != manifest.splits["train"].ledger.unscheduled:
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
    location: str, manifest: Manifest, shard: Shard, tokens: Tokens, origin: list[pa.RecordBatch]
) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
    """A plan's rows as a reader would render them, each batch with its part of the provenance."""
    try:
        plan.read(location, manifest, shard, tokens)
        rows = plan.read_rows(location, manifest, shard, tokens, origin=False)
        table, entry = pa.Table.from_batches(origin).combine_chunks().to_batches()[0], 0
        row_numbers = arrow.numbers(table["row"])
        for batch in rows.batches(unit=manifest.row_group):
            stop = int(np.searchsorted(row_numbers, batch.first_row + len(batch)))
            yield rendered(batch, manifest), table.slice(entry, stop - entry)
            entry = stop
    except files.StoreError:
        raise
    except VarprepError as error:
        raise UnreadableError("provenance", str(error).rstrip(".")) from None
    except (ValueError, IndexError):
        raise UnreadableError("shape", "its plan puts more in a row than fits") from None
