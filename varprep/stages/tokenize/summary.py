"""The summary that `tokenize` prints."""

from collections.abc import Sequence

import numpy as np

from varprep.base import words
from varprep.base.arrays import total
from varprep.encode.encoder import Encoder
from varprep.encode.records import counted_warnings
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import VarprepError
from varprep.model.contents import SKIPPED_FILE, Contents, Split, split_line
from varprep.model.images import ids_in
from varprep.model.manifest import VALIDATION
from varprep.model.tokens import TokenArrays
from varprep.read.header import USUAL_NAME
from varprep.stages.tokenize.collector import Collector, by_reason
from varprep.transforms.source_summary import leaked_examples

_PREVIEW = 70  # characters at each end of a stretch


def without_records(contents: Contents, collector: Collector, named: Sequence[str]) -> Contents:
    """An empty file that was named is a mistake. In a folder it may be one."""
    empty = [source.name for source, count in zip(collector.sources, collector.records, strict=True) if not count]
    for name in empty:
        if name in named:
            raise VarprepError(f"{name} has no records. Check that it is the right file, or leave it out.")
    return (
        contents.with_warning(f"no records in {words.counted(len(empty), 'file')}, such as {empty[0]}")
        if empty
        else contents
    )


def with_summary(contents: Contents, collector: Collector, encoder: Encoder, preview: str) -> Contents:
    for name, split in contents.splits.items():
        ledger, trained = split.ledger, int(split.pieces.trained.sum(dtype=np.int64))
        share = f" ({words.percent(trained, ledger.read.tokens)} trained)" if contents.manifest.has_mask else ""
        contents = contents.with_message(
            split_line(name, f"tokenized {words.counted(ledger.records, 'record')} into ")
            + f"{words.counted(ledger.read.examples, 'example')} of {words.counted(ledger.read.tokens, 'token')}{share}"
            + (f"; skipped {by_reason(ledger.skipped)}" if ledger.skipped else "")
        )
    tokens = sum(split.ledger.read.tokens for split in contents.splits.values())
    contents = contents.with_message(*encoder.notes, *counted_warnings.notes(collector.counts, tokens))
    if contents.manifest.images:
        contents = contents.with_message(_images(contents, contents.manifest.images.processor, tokens))
    if part := contents.manifest.part:
        empty = "" if contents.splits else ", which has no examples"
        contents = contents.with_message(
            f"this is part {part.index}/{part.count}{empty}: give all parts to `varprep join`"
        )
    if collector.reused:
        contents = contents.with_message(
            f"reused {collector.reused:,} of {words.counted(collector.blocks, 'tokenized block')}"
        )
    contents = contents.with_message(preview).with_warning(
        *_guessed_header(collector, encoder), *encoder.warnings, *counted_warnings.describe(collector.counts)
    )
    if collector.skipped:
        first = collector.skipped[0]
        place = f"in {first['file']}" if contents.manifest.part else f"{first['file']} line {first['line']}"
        contents = contents.with_warning(
            f"skipped {words.counted(len(collector.skipped), 'bad record')}, listed in the output's {SKIPPED_FILE}. "
            f"The first is {place}: {first['message']}"
        )
    if leaked := leaked_examples(contents):
        contents = contents.with_warning(
            f"{leaked:,} of {words.counted(len(contents.splits[VALIDATION]), 'validation record')} are also in train, "
            "so the validation loss will look too good. `varprep dedup` removes them from train."
        )
    return contents


def _images(contents: Contents, processor: str, tokens: int) -> str:
    tables = [split.pieces for split in contents.splits.values()]
    share = words.percent(sum(total(pieces.image_tokens) for pieces in tables), tokens)
    return (
        f"found {words.counted(len(ids_in(tables)), 'distinct image')}, which {processor} makes {share} of the tokens"
    )


def _guessed_header(collector: Collector, encoder: Encoder) -> list[str]:
    """In a CSV file of one column, nothing but the name tells a header from a short first record."""
    if encoder.shape != "text" or encoder.options.text_column or USUAL_NAME.fullmatch(encoder.schema.needed[0].strip()):
        return []
    return [
        f"took {encoder.schema.needed[0]!r} in {source.name} for the header. If it is a record, pass "
        "--csv-columns text; if not, name it with --text-column."
        for source in collector.sources[:1]
        if source.format == "csv" and not source.options.csv_columns
    ]


def first_example(examples: Split, tokenizer: Tokenizer) -> str | None:
    """The first example, decoded and shortened, with each trained stretch between [[ and ]] unless all is trained."""
    if not len(examples):
        return None
    first = examples.pieces.take(slice(1))
    tokens: TokenArrays = examples.tokens.gather(*first.spans())
    places = np.arange(len(tokens))
    mask = np.ones(len(tokens), bool) if tokens.mask is None else tokens.mask
    stretch = mask.astype(np.int8) + (places >= first.sequences.own[0])
    shown, is_masked = [], tokens.mask is not None and not first.plain[0]
    for indexes in np.split(places, np.flatnonzero(np.diff(stretch)) + 1)[:5]:
        ids = (
            tokens.ids[indexes].tolist()
            if len(indexes) < 400
            else tokens.ids[[*indexes[:200], *indexes[-200:]]].tolist()
        )
        text = tokenizer.decode(ids)
        text = text if len(text) <= 2 * _PREVIEW else f"{text[:_PREVIEW]} ... {text[-_PREVIEW:]}"
        shown.append(f"[[{text}]]" if mask[indexes[0]] and is_masked else text)
    return f"first example{', [[trained]]' if is_masked else ''}: {words.printable(''.join(shown))}"
