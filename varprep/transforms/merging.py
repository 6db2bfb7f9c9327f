"""What `mix` and `join` share: several datasets as one."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from varprep.base import large
from varprep.base.arrays import starts_of
from varprep.encode.tokenizer.finding import PROCESSOR_FILES
from varprep.errors import VarprepError
from varprep.model.contents import SKIPPED_FILE, TOKENIZER_FOLDER, Contents, RowSplit, Split
from varprep.model.images import Images
from varprep.model.ledger import Ledger
from varprep.model.manifest import ImageSettings, Manifest
from varprep.model.pieces import Pieces
from varprep.model.tokens import Tokens
from varprep.plan.rows import Rows
from varprep.transforms.vocabularies import Vocabulary, both_named, ids_agree


def in_common(datasets: Sequence[Contents], names: Sequence[str]) -> Contents:
    """The kind, tokenizer and columns that these datasets have together. Raises if they can't be put together.

    The tokenizer is the one with the most tokens, and of those one that has images or has rendered a template.
    """
    manifests = [dataset.manifest for dataset in datasets]
    first = manifests[0]
    ranks = [(other.tokenizer.vocab_size, bool(other.images), other.has_mask) for other in manifests]
    widest = datasets[ranks.index(max(ranks))]
    for name, dataset, other in zip(names, datasets, manifests, strict=True):
        if not ids_agree(Vocabulary.of(dataset), Vocabulary.of(widest)):
            both = both_named(widest.manifest.tokenizer, other.tokenizer)
            raise VarprepError(
                f"{names[ranks.index(max(ranks))]} and {name} were made with different tokenizers ({both}), so their "
                "ids mean different things. Tokenize both with one."
            )
        if other.kind != first.kind and not (other.example_kind.mixes_with_text and first.example_kind.mixes_with_text):
            raise VarprepError(
                f"{names[0]} ({first.kind}) and {name} ({other.kind}) need different columns, and can't be mixed. "
                "Train on them one after the other."
            )
        if odd := sorted({*first.token_columns} ^ {*other.token_columns}, key=lambda column: column.name):
            raise VarprepError(
                f"{names[0]} and {name} don't both have the token column {odd[0].name} with one type and width. "
                "Tokenize both with the same --token-column."
            )
    manifest = Manifest(
        kind=next((other.kind for other in manifests if not other.example_kind.is_plain), first.kind),
        tokenizer=widest.manifest.tokenizer,
        kept_columns={
            n: t for n, t in first.kept_columns.items() if all(m.kept_columns.get(n) == t for m in manifests)
        },
        extra_channels=first.token_columns,
        images=common_image_settings(datasets, names),
        has_windows=any(other.has_windows for other in manifests),
    )
    if any(other.has_weights for other in manifests):
        manifest = manifest.with_weights()
    return Contents(manifest, {}, tokenizer_files(widest, datasets))


def tokenizer_files(widest: Contents, datasets: Sequence[Contents]) -> dict[str, bytes]:
    """Those of `widest`. If it has no images, the processor's files come from a dataset that has."""
    found = {name: data for name, data in widest.attachments.items() if name.startswith(TOKENIZER_FOLDER)}
    if with_images := [dataset for dataset in datasets if dataset.manifest.images]:
        own = with_images[0].attachments
        for name in (TOKENIZER_FOLDER + file for file in PROCESSOR_FILES):
            found.pop(name, None)
            found |= {name: own[name]} if name in own else {}
    return found


def common_image_settings(datasets: Sequence[Contents], names: Sequence[str]) -> ImageSettings | None:
    """One processor makes the pixels of all images, so it must have counted them all, and written every chat."""
    found = [(name, each.manifest.images) for name, each in zip(names, datasets, strict=True) if each.manifest.images]
    for name, settings in found:
        if settings.digest != found[0][1].digest:
            raise VarprepError(
                f"the images of {found[0][0]} and {name} were counted with different settings of the processor. "
                "Tokenize both with one model and the same --processor-arg."
            )
    for name, dataset in zip(names, datasets, strict=True) if found else ():
        if any(source.encoder.get("images", {}).get("is_other_template") for source in dataset.manifest.sources):
            raise VarprepError(
                f"the chats of {name} were written as the tokenizer does, and those of {found[0][0]} as the processor "
                "does, which is another way. Tokenize the former again with --with-images."
            )
    return found[0][1] if found else None


def merged_contents(datasets: Sequence[Contents], common: Contents, splits: Mapping[str, Split]) -> Contents:
    """`common` with these splits, and with the skipped records and the summaries of those it was made of."""
    skipped = b"".join(dict.fromkeys(dataset.attachments.get(SKIPPED_FILE, b"") for dataset in datasets))
    return Contents(
        common.manifest,
        splits,
        {**common.attachments, **({SKIPPED_FILE: skipped} if skipped else {})},
        tuple(path for dataset in datasets for path in dataset.read_from),
        tuple(message for dataset in datasets for message in dataset.messages),
        images=Images.join(dataset.images for dataset in datasets),
    )


def join_rows(splits: Sequence[RowSplit], manifest: Manifest) -> RowSplit:
    """Rows end to end, with an empty ledger. Each split has only its rows' pieces, in their order."""
    tokens, pieces = _sharing_tokens(splits, manifest)
    ends = large.cumsum(large.concatenate([split.counts for split in splits]))
    return RowSplit(
        Pieces.join(pieces),
        tokens,
        Ledger(),
        Rows(large.arange(sum(map(len, pieces))), ends),
        large.concatenate([split.cells for split in splits]),
        large.concatenate([split.row_epochs for split in splits]),
    )


def _sharing_tokens(splits: Sequence[Split], manifest: Manifest) -> tuple[Tokens, list[Pieces]]:
    """One store for these splits, which has a buffer once however many use it, and their pieces in it."""
    buffers = {id(buffer): buffer for split in splits for buffer in split.tokens.buffers}
    tokens = Tokens(list(buffers.values()), manifest.channels)
    bases, moved = dict(zip(buffers, tokens.bases.tolist(), strict=True)), []
    for split in splits:
        shifts = np.array([bases[id(buffer)] for buffer in split.tokens.buffers]) - split.tokens.bases
        starts = (start + shifts[split.tokens.buffer_of(start)] for (start,) in large.each(split.pieces.start))
        moved.append(split.pieces.replace(start=large.concatenate(starts)))
    return tokens, moved


def join(splits: Sequence[Split], manifest: Manifest) -> Split:
    """The splits end to end, with the columns that `manifest` says the whole has."""
    shifts = starts_of(np.array([split.tokens.end for split in splits]))
    tokens = Tokens(
        [buffer for split in splits for buffer in split.tokens.buffers],
        manifest.channels,
        np.concatenate([split.tokens.bases + shift for split, shift in zip(splits, shifts, strict=True)]),
    )
    if len(splits) == 1 and not manifest.kept_columns:
        return Split(splits[0].pieces.with_extras(None), tokens, splits[0].ledger)
    pieces = (
        some.with_addresses_shifted(shift).with_extras(_extras(some, manifest))
        for split, shift in zip(splits, shifts, strict=True)
        for (some,) in large.each(split.pieces)
    )
    return Split(Pieces.join(pieces), tokens, Ledger.sum([split.ledger for split in splits]))


def _extras(pieces: Pieces, manifest: Manifest) -> pa.Table | None:
    if pieces.extras is None or not manifest.kept_columns:
        return None
    return pieces.extras.select(list(manifest.kept_columns))
