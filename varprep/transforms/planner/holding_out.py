"""Keeps train and validation apart, in this run and with the runs before it."""

import dataclasses

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import Bools, Ints
from varprep.errors import VarprepError
from varprep.model import history
from varprep.model.contents import Contents, Split
from varprep.model.grouping import is_among
from varprep.model.ledger import IN_TRAINING, IN_VALIDATION, Ledger, ledger_of_dropped
from varprep.model.manifest import TRAIN, VALIDATION, Manifest
from varprep.model.pieces import Pieces
from varprep.transforms import packing
from varprep.transforms.merging import join


def with_validation_apart(contents: Contents) -> Contents:
    """What an earlier run trained can't validate. What validates, now or in an earlier run, is not trained."""
    held_before = history.held_out_before(contents)
    if VALIDATION not in contents.splits and not len(held_before):
        return contents
    trained = history.trained_before(contents).key
    if VALIDATION in contents.splits and len(trained):
        contents = _without_trained_validation(contents, trained)
    train = contents.train.pieces
    if validation := contents.splits.get(VALIDATION):
        is_copy = large.isin(train.hash, validation.pieces.hash)
        if is_copy.any():
            contents = contents.with_message(f"left {_examples(train, is_copy)} out of train, which validation has too")
            contents = _drop_pieces(contents, TRAIN, is_copy, IN_VALIDATION)
    still_held = large.compute(lambda hashes, spent: hashes[~spent], held_before, is_among(held_before, trained))
    train = contents.train.pieces
    is_held = large.isin(train.hash, still_held)
    if is_held.any():
        contents = contents.with_message(f"held out {_examples(train, is_held)}, as an earlier run did")
        contents = _move_pieces(contents, TRAIN, is_held)
    if not len(contents.train.pieces):
        raise VarprepError("every example of train is held out for validation too. Validate on other records.")
    validation = contents.splits.get(VALIDATION)
    if validation is not None and not len(validation.pieces):
        contents = _without_validation(contents)
    return contents


def _without_trained_validation(contents: Contents, trained: Ints) -> Contents:
    """What `split` took from train goes back there. The records of a validation file are never trained."""
    pieces = contents.splits[VALIDATION].pieces
    is_spent = is_among(pieces.hash, trained)
    if not is_spent.any():
        return contents
    contents = contents.with_warning(
        f"left {_examples(pieces, is_spent)} out of validation, which an earlier run has trained. "
        "To hold out others in their place, pass --after to `split` too."
    )
    is_train_file = np.array([entry.split == TRAIN for entry in contents.manifest.inputs])
    goes_back = large.compute(lambda spent, file: spent & is_train_file[file], is_spent, pieces.file)
    contents = _move_pieces(contents, VALIDATION, goes_back)
    return _drop_pieces(contents, VALIDATION, is_among(contents.splits[VALIDATION].pieces.hash, trained), IN_TRAINING)


def _without_validation(contents: Contents) -> Contents:
    """Train takes over the ledger of a validation split that has nothing left."""
    ledger = contents.train.ledger + contents.splits[VALIDATION].ledger
    returned = Ledger.of_sources(
        {
            source: Ledger(held_out=own.received, received=own.received)
            for source, own in enumerate(ledger.by_source(len(contents.manifest.sources)))
        }
    )
    return contents.replace(splits={TRAIN: dataclasses.replace(contents.train, ledger=ledger - returned)})


def _drop_pieces(contents: Contents, name: str, is_gone: Bools, reason: str) -> Contents:
    if not is_gone.any():
        return contents
    split = contents.splits[name]
    rest = _remaining_split(
        split, is_gone, ledger_of_dropped(reason, split.pieces.counts(is_gone)), contents.manifest, name
    )
    return contents.replace(splits={**contents.splits, name: rest})


def _move_pieces(contents: Contents, name: str, is_moved: Bools) -> Contents:
    """With these pieces of one split at the end of the other."""
    if not is_moved.any():
        return contents
    manifest, split, other_name = contents.manifest, contents.splits[name], VALIDATION if name == TRAIN else TRAIN
    moved = split.entry_pieces(large.where(np.asarray, split.stored(is_moved)))
    parts = [Split(moved, split.tokens, Ledger.of_counts(moved.counts(), lambda count: Ledger(received=count)))]
    if (other := contents.splits.get(other_name)) is not None:
        parts.insert(0, Split(other.entry_pieces(slice(None)), other.tokens, other.ledger))
    change = Ledger.of_counts(moved.counts(), lambda count: Ledger(held_out=count))
    splits = {
        name: _remaining_split(split, is_moved, change, manifest, name),
        other_name: packing.arrange_in_rows(join(parts, manifest), manifest, 0, other_name)[0],
    }
    return contents.replace(splits={TRAIN: splits[TRAIN], VALIDATION: splits[VALIDATION]})


def _remaining_split(split: Split, is_gone: Bools, change: Ledger, manifest: Manifest, name: str) -> Split:
    """The other pieces, in rows again if they were and there are any."""
    stays = large.where(np.logical_not, split.stored(is_gone))
    rest = Split(split.entry_pieces(stays), split.tokens, split.ledger + change)
    return packing.arrange_in_rows(rest, manifest, 0, name)[0] if len(stays) else rest


def _examples(pieces: Pieces, chosen: Bools) -> str:
    indexes = large.where(np.asarray, chosen)
    keys = large.take(pieces.source, indexes), large.take(pieces.example, indexes)
    return words.counted(len(large.first_of_each(*keys)), "example")
