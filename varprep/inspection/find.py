"""`find`: where a text is. docs/guides/checking.md describes each key."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from varprep.base import digests, large
from varprep.base.arrays import Ints, ends_of, ramps, starts_of
from varprep.base.frozen import frozen
from varprep.curate.scan import ScannedTokens, Scanner
from varprep.curate.sorted_arrays import is_among, is_new, sorted_unique
from varprep.curate.stored_examples import StoredExamples, stored_examples
from varprep.curate.token_bytes import END, TokenBytes
from varprep.curate.whole_examples import WholeExamples, identities
from varprep.errors import UsageError
from varprep.model.contents import Contents, RowSplit
from varprep.model.manifest import TRAIN
from varprep.options.searching import FindOptions
from varprep.pipeline.dataset import DatasetLike, store_of
from varprep.store.publish.output import read_only_resources

_CONTEXT, _LONGEST = 8, 48
"""The tokens that an excerpt shows on each side of a match, and of the match itself."""
_EXAMPLE, _START, _STOP, _TRAINED = range(4)


def find(dataset: DatasetLike, text: str, **options: Any) -> dict[str, Any]:
    """Where `text` is: its file and line, and in a run the steps that train it. Takes the options of the command."""
    chosen = FindOptions.from_keywords(options)
    if not isinstance(text, str) or not text.replace(END, " ").strip():
        raise UsageError("`find` needs a text to look for. Give it after the dataset, in quotes.")
    with read_only_resources(chosen.job) as resources:
        contents = store_of(dataset, resources).load(resources)
        search = _Search(TokenBytes.of(contents.attachments, markup=True), _pattern(text.replace(END, " ")))
        scanner = Scanner(resources, digests.of_values(contents.manifest.fingerprint, text))
        count, matches = 0, list[dict[str, Any]]()
        for name, split in contents.splits.items():
            phases = stored_examples(split, name, contents.manifest)
            parts = [_hits(stored, search, scanner, name, chosen.limit) for stored in phases]
            found = sorted_unique(large.concatenate(part.found for part in parts))
            count += len(found)
            matches += _describe_matches(
                contents, name, parts, found[: chosen.limit - len(matches)], search.token_bytes
            )
    return {"examples": count, "matches": matches}


def _pattern(text: str) -> re.Pattern[str]:
    """Spaces may stand anywhere but inside a word, since some tokenizers keep no record of them."""
    pattern = ""
    for space, part in re.findall(r"(\s*)([A-Za-z0-9]+|\S)", text):
        between_words = space and pattern[-1:].isalnum() and part.isalnum() and (pattern[-1] + part).isascii()
        if pattern:
            pattern += r"\s+" if between_words else r"\s*"
        pattern += re.escape(part)
    return re.compile(pattern, re.IGNORECASE)


@frozen
class _Search:
    token_bytes: TokenBytes
    pattern: re.Pattern[str]

    def __call__(self, batch: ScannedTokens) -> Ints:
        """For each match: its example, the tokens at which it starts and stops there, and whether the mask has any."""
        data, token_starts = self.token_bytes.spell(batch.tokens.ids, batch.lengths)
        text = data.decode(errors="surrogateescape")
        edges = [edge for match in self.pattern.finditer(text) for edge in match.span()]
        if not edges:
            return np.zeros((0, 4), np.int64)
        sizes = [len(text[a:b].encode(errors="surrogateescape")) for a, b in itertools.pairwise([0, *edges])]
        first, last = (np.searchsorted(token_starts, np.cumsum(sizes).reshape(-1, 2) - [0, 1], side="right") - 1).T
        example = np.searchsorted(ends_of(batch.lengths + 1), first, side="right")
        start, stop, trained = first - example, last + 1 - example, np.ones(len(first), bool)
        if batch.tokens.mask is not None:
            before = np.append(0, np.cumsum(batch.tokens.mask))
            trained = before[stop] > before[start]
        begins = starts_of(batch.lengths)[example]
        return np.stack([example + batch.first, start - begins, stop - begins, trained], axis=1)


@frozen
class _Hits:
    stored: StoredExamples
    found: Ints
    """The identity of every example that holds the text."""
    matches: Ints
    """As `_Search` gives them, for as many examples as may be listed, ordered by `identities`."""
    identities: Ints


def _hits(stored: StoredExamples, search: _Search, scanner: Scanner, split: str, limit: int) -> _Hits:
    examples, found = stored.examples, large.Growing()
    matches, owners = np.zeros((0, 4), np.int64), np.zeros(0, np.int64)
    for scanned in scanner.scan(f"searching {split}", search, examples, large.arange(len(examples))):
        more = scanned.load()
        more[:, _EXAMPLE] = scanned.chosen[more[:, _EXAMPLE]]
        more_owners = identities(examples.firsts.take(more[:, _EXAMPLE]))
        found.append(np.unique(more_owners))
        matches, owners = np.concatenate([matches, more]), np.append(owners, more_owners)
        order = np.lexsort((matches[:, _START], owners))
        order = order[np.cumsum(is_new(owners[order])) <= limit]
        matches, owners = matches[order], owners[order]
    return _Hits(stored, found.finish(), matches, owners)


def _describe_matches(
    contents: Contents, name: str, parts: list[_Hits], wanted: Ints, token_bytes: TokenBytes
) -> Iterator[dict[str, Any]]:
    manifest, split, described = contents.manifest, contents.splits[name], dict[int, dict[str, Any]]()
    is_run = name == TRAIN and manifest.run is not None
    for part in parts:
        examples, chosen = part.stored.examples, np.isin(part.identities, wanted)
        matches, owners = part.matches[chosen], part.identities[chosen]
        firsts = examples.firsts.take(matches[:, _EXAMPLE])
        trained = matches[:, _TRAINED] > 0
        if not manifest.example_kind.has_token_loss:
            trained &= matches[:, _STOP] > firsts.prompt
        for index in np.flatnonzero(is_new(owners)).tolist():
            origin = {"file": manifest.inputs[firsts.file[index]].name, "line": int(firsts.line[index])}
            excerpt = _excerpt(examples, matches[index], token_bytes)
            entry = {"split": name, **origin, "excerpt": excerpt, "trained": False, "rows": []}
            described.setdefault(int(owners[index]), entry)
        for owner in np.unique(owners[trained]).tolist():
            described[owner]["trained"] = True
        entries, pieces = _entries(part.stored, matches)
        rows = np.searchsorted(split.rows.ends, entries, side="right") if isinstance(split, RowSplit) else entries
        for owner, row in zip(identities(examples.pieces.take(pieces)).tolist(), rows.tolist(), strict=True):
            described[owner]["rows"].append(row)
    for _, entry in sorted(described.items()):
        steps = sorted({manifest.phase_of_row(row).place_of(row)[0] for row in entry["rows"]}) if is_run else None
        yield entry | {"rows": sorted(set(entry["rows"])), "steps": steps}


def _entries(stored: StoredExamples, matches: Ints) -> tuple[Ints, Ints]:
    """The entries of the stored order that hold a part of these matches, and the piece of each."""
    pieces, counts = stored.examples.pieces_of(matches[:, _EXAMPLE])
    lengths = stored.examples.pieces.length[pieces]
    starts = starts_of(lengths)
    starts -= starts[np.arange(len(pieces)) - ramps(counts)]
    match_starts, match_stops = (np.repeat(matches[:, column], counts) for column in (_START, _STOP))
    holding = np.unique(pieces[(starts < match_stops) & (starts + lengths > match_starts)])
    if stored.order is None:
        return holding, holding
    entries = large.where(lambda some: is_among(some, holding), stored.order)
    return entries + stored.first_entry, stored.order[entries]


def _excerpt(examples: WholeExamples, match: Ints, token_bytes: TokenBytes) -> str:
    example, start, stop, _ = match.tolist()
    spans = examples.spans(np.array([example]))
    ids = examples.tokens.gather(spans.starts, spans.sizes).ids
    shown = ids[max(0, start - _CONTEXT) : min(stop, start + _LONGEST) + _CONTEXT]
    return token_bytes.spell(shown, np.array([len(shown)]))[0][:-1].decode(errors="ignore")
