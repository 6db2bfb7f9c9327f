"""What `filter`, `dedup` and `decontaminate` share: the ledger, the list of rejects and the summary."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from varprep.base import digests, files, large, words
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.curate.scan import Scanner
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import Contents, Split, split_line
from varprep.model.ledger import Ledger, ledger_of_dropped
from varprep.model.local_folders import original_path
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces
from varprep.model.privacy import public_name
from varprep.options.curating import CuratingOptions
from varprep.runtime.resources import Resources

_LINES = 2**16


@frozen
class Removed:
    """Pieces that one split loses for one reason."""

    reason: str
    pieces: Ints
    matched: Callable[[slice], Iterable[object]] = lambda some: [None] * (some.stop - some.start)
    """What some of these pieces matched, as JSON values."""


Removals = Mapping[str, Sequence[Removed]]
"""By the name of the split."""


def scanner_for(contents: Contents, options: CuratingOptions, resources: Resources, *more: object) -> Scanner:
    deciding = options.recorded() | {"rejects": None}
    return Scanner(resources, digests.of_values(contents.manifest.fingerprint, options.NAME, deciding, more))


def check_rejects(
    contents: Contents, options: CuratingOptions, resources: Resources, also_read: Iterable[str] = ()
) -> None:
    """Refuse a list of rejects that would replace an input, or be replaced by the output."""
    if options.rejects is None or files.is_url(rejects := str(options.rejects)):
        return
    if os.path.isdir(rejects):
        raise UsageError(f"--rejects {rejects} is a folder. Name a file.")
    used = [*contents.read_from, *map(original_path, contents.manifest.inputs), *also_read, resources.output]
    for path in (os.path.realpath(path) for path in used if path):
        if os.path.commonpath([path, os.path.realpath(rejects)]) == path:
            raise UsageError(f"--rejects {rejects} would write into {path}, an input or the output. Name another file.")


def origins(pieces: Pieces, manifest: Manifest) -> list[dict[str, Any]]:
    names = [entry.name.encode(errors="replace").decode() for entry in manifest.inputs]
    return [
        {"file": names[file], "line": line}
        for file, line in zip(pieces.file.tolist(), pieces.line.tolist(), strict=True)
    ]


def write_rejects(contents: Contents, removals: Removals, options: CuratingOptions) -> Contents:
    """Write the removed examples to `--rejects`, if given. Returns `contents`, with any warning added."""
    if options.rejects is None:
        return contents
    path = str(options.rejects)
    earlier = [
        stage.name for stage in contents.manifest.all_stages if stage.options.get("rejects") == public_name(path)
    ]
    if earlier and files.size(path) is None:
        earlier = []
    with files.atomic_writer(path) as stream:
        for name, split in contents.splits.items():
            for removed in removals[name]:
                for start in range(0, len(removed.pieces), _LINES):
                    some = slice(start, min(start + _LINES, len(removed.pieces)))
                    places = origins(split.pieces.with_extras(None).take(removed.pieces[some]), contents.manifest)
                    entries = (
                        place | {"split": name, "reason": removed.reason, "matched": matched}
                        for place, matched in zip(places, removed.matched(some), strict=True)
                    )
                    stream.write(b"".join(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE) for entry in entries))
    return contents.with_warning(
        *(
            f"--rejects {options.rejects} replaced the list of `{name}`. Name a file for each stage."
            for name in earlier[-1:]
        )
    )


def remove_examples(contents: Contents, removals: Removals, options: CuratingOptions, remedy: str) -> Contents:
    """The examples that remain. `remedy` is for a split that would have none."""
    contents = write_rejects(contents, removals, options)
    splits = {}
    for name, split in contents.splits.items():
        is_gone = large.zeros(len(split.pieces), bool)
        for removed in removals[name]:
            large.put(is_gone, removed.pieces, True)
        if is_gone.all():
            raise emptied_error(options, name, len(is_gone), remedy)
        change = Ledger.sum(
            [ledger_of_dropped(each.reason, split.pieces.counts(each.pieces)) for each in removals[name]]
        )
        pieces = split.pieces.take(large.where(np.logical_not, is_gone)) if is_gone.any() else split.pieces
        splits[name] = split.replace(pieces=pieces, ledger=split.ledger + change)
        contents = contents.with_message(split_line(name, _summary(split, change)))
    return contents.replace(splits=splits)


def emptied_error(options: CuratingOptions, split: str, count: int, remedy: str) -> VarprepError:
    return VarprepError(f"`{options.NAME}` would remove all {words.counted(count, 'example')} of {split}. {remedy}")


def _summary(before: Split, change: Ledger) -> str:
    had, gone = before.ledger.kept, change.all_dropped
    noun = "piece" if before.ledger.extra_pieces else "example"
    line = f"kept {had.examples - gone.examples:,} of {words.counted(had.examples, noun)}"
    reasons = ", ".join(f"{count.examples:,} ({reason})" for reason, count in change.dropped.items())
    return f"{line}; removed {reasons}, {words.percent(gone.tokens, had.tokens)} of the tokens" if gone else line
