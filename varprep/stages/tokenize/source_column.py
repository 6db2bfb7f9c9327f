"""`tokenize --source-column`: each value of a kept column becomes a source."""

import dataclasses

import numpy as np
import pyarrow as pa

from varprep.base import arrow, words
from varprep.base.arrays import Ints
from varprep.errors import VarprepError
from varprep.model.contents import Contents, Split
from varprep.model.ledger import Ledger
from varprep.model.pieces import Pieces
from varprep.transforms.source_summary import source_lines

MOST_SOURCES = 10_000


def by_source_column(contents: Contents, column: str, *, keeps_it: bool) -> Contents:
    """The sources are in the order of their names, so the order of the records decides nothing."""
    manifest, found = contents.manifest, set[str]()
    for split in contents.splits.values():
        for chunk in split.pieces.chunks():
            found |= set(_names(split.pieces[chunk], column).unique().to_pylist())
            if len(found) > MOST_SOURCES:
                raise VarprepError(
                    f"--source-column {column} has over {MOST_SOURCES:,} different values, which is the limit. "
                    "Name a column that says which dataset or domain a record is from."
                )
    if not found:
        return contents
    names, kept = sorted(found), {n: kind for n, kind in manifest.kept_columns.items() if n != column or keeps_it}
    sources = tuple(
        dataclasses.replace(manifest.sources[0], name=name, value=name, key="", shares_files=True) for name in names
    )
    splits = {name: _divide_into_sources(split, column, names, keeps_it) for name, split in contents.splits.items()}
    result = contents.replace(splits=splits).with_manifest(sources=sources, kept_columns=kept)
    counts = sum((split.ledger for split in splits.values()), Ledger()).by_source(len(names))
    return result.replace(manifest=result.manifest.with_source_keys()).with_message(
        f"{column} names {words.counted(len(names), 'source')}",
        *source_lines(sources, {"tokens": [ledger.read.tokens for ledger in counts]}),
    )


def _names(pieces: Pieces, column: str) -> pa.ChunkedArray:
    import pyarrow.compute as pc

    assert pieces.extras is not None
    return pc.utf8_trim_whitespace(pieces.extras[column].cast(pa.string()))


def _divide_into_sources(split: Split, column: str, names: list[str], keeps_it: bool) -> Split:
    import pyarrow.compute as pc

    def numbers(some: Pieces) -> Ints:
        return arrow.numbers(arrow.fresh(pc.index_in(_names(some, column), pa.array(names))))

    pieces = split.pieces.replace(source=split.pieces.compute(numbers))
    if not keeps_it and pieces.extras is not None:
        pieces = pieces.with_extras(pieces.extras.drop_columns(column) if pieces.extras.num_columns > 1 else None)
    later = np.bincount(pieces.source[pieces.sibling > 0], minlength=len(names)).tolist()
    own = {
        source: Ledger(records=count.examples - later[source], read=count, extra_examples=later[source])
        for source, count in pieces.counts().items()
    }
    return split.replace(pieces=pieces, ledger=dataclasses.replace(split.ledger, sources=own))
