"""Gives tokenized chats their full runs of image tokens, and their images' segments their ids."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from varprep.base.arrays import Ints, ends_of, run_sums, starts_of
from varprep.encode.drafts import Drafts
from varprep.encode.encoded import Tally
from varprep.encode.images.image_rules import ImageRules
from varprep.encode.marked import Marked
from varprep.errors import RecordError


def with_image_tokens(marked: Marked, drafts: Drafts, rules: ImageRules, tally: Tally) -> Marked:
    """`marked` has the drafts of the records that are not bad, in order."""
    sides = [side for side, owner in zip(drafts.sides, drafts.owners, strict=True) if owner not in tally.bad]
    if not sides or not (rules.are_expected or any(side.images for side in sides)):
        return marked
    is_image_token = np.isin(marked.ids, rules.processor.settings.token_ids)
    due = [sum(len(image.replacement.runs) for image in side.images) for side in sides]
    if (is_wrong := run_sums(is_image_token, marked.lengths) != due).any():
        message = "its text has one of the model's image tokens, with no image for it. Remove that, or add the image."
        tally.bad.update(dict.fromkeys(marked.owners[is_wrong].tolist(), RecordError("stray image token", message)))
        return with_image_tokens(
            marked.take(np.flatnonzero(~np.isin(marked.owners, list(tally.bad)))), drafts, rules, tally
        )
    images = [image for side in sides for image in side.images]
    repeats = np.ones(len(marked.ids), np.int32)
    repeats[is_image_token] = [run for image in images for run in image.replacement.runs]
    marked = _repeat_tokens(marked, repeats)
    if rules.adds_bos:
        marked = _opened_with(marked, rules.tokenizer.opening)
    return dataclasses.replace(marked, images=np.array([image.id for image in images], np.int64))


def _repeat_tokens(marked: Marked, repeats: Ints) -> Marked:
    places = np.append(0, ends_of(repeats))
    firsts = np.repeat(starts_of(marked.lengths), marked.parts.counts)[:, None]
    parts = marked.parts._replace(spans=places[marked.parts.spans + firsts] - places[firsts])
    ids, lengths = np.repeat(marked.ids, repeats), run_sums(repeats, marked.lengths)
    return dataclasses.replace(marked, ids=ids, lengths=lengths, parts=parts)


def _opened_with(marked: Marked, opening: Sequence[int]) -> Marked:
    places = np.repeat(starts_of(marked.lengths), len(opening))
    return dataclasses.replace(
        marked,
        ids=np.insert(marked.ids, places, np.tile(opening, len(marked.lengths))),
        lengths=marked.lengths + len(opening),
        parts=marked.parts._replace(spans=marked.parts.spans + len(opening)),
    )
