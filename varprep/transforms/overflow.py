"""Makes every example fit a width, as `--overflow` says, and accounts for what that costs."""

from dataclasses import dataclass

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import Ints
from varprep.errors import UsageError, VarprepError
from varprep.model import sequences
from varprep.model.contents import Contents, Split
from varprep.model.ledger import NO_TRAINED_TOKEN, NO_WHOLE_TURN, TOO_LONG, Count, Ledger, dropping
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.pieces import Pieces
from varprep.plan.overflow import Cuts, last_within, shorten, split_long
from varprep.transforms import cutting

_WARN_ABOVE = 0.05
_FOR_PREFERENCES = ("truncate-prompt", "truncate", "truncate-left", "drop", "error")
_CHOICES = {
    "text": ("split", "truncate", "truncate-left", "drop", "error"),
    "supervised": ("truncate", "truncate-prompt", "turns", "truncate-left", "drop", "error"),
    "pairs": _FOR_PREFERENCES,
    "unpaired": _FOR_PREFERENCES,
}
_KINDS = {"text": "plain text", "supervised": "supervised examples"}


@dataclass(frozen=True)
class Limit:
    width: int
    overflow: str | None
    flag: str
    """The width as the user gave it, such as "--seq-len 2048"."""
    for_text: str
    """What happens to plain text when `overflow` is None or is meant for chats. "keep" leaves it whole."""

    def rule(self, manifest: Manifest, *, plain: bool) -> str:
        if plain:
            return self.overflow if self.overflow in _CHOICES["text"] else self.for_text
        return self.overflow if self.overflow in _CHOICES[manifest.kind] else _CHOICES[manifest.kind][0]


def check(manifest: Manifest, overflow: str | None) -> None:
    choices = _CHOICES.get(manifest.kind)
    splits_its_text = overflow == "split" and any(source.shape == "text" for source in manifest.sources)
    if overflow and choices and overflow not in choices and not splits_its_text:
        kind = _KINDS.get(manifest.kind, "preference data")
        raise UsageError(f"--overflow {overflow} does not apply to {kind}. Choose {words.either(choices)}.")


def fit(contents: Contents, limit: Limit) -> tuple[Contents, dict[str, Ledger]]:
    """Examples of at most the width that each have a trained token, and what each split's ledger gained."""
    splits, changes = {}, {}
    for name, split in contents.splits.items():
        pieces, changes[name], cut_again = _fit(split, limit, contents.manifest)
        # The ledger counts an example that two stages cut once. A short piece of a split one can't be told from it.
        counted = Ledger() if any(each.ledger.split for each in contents.splits.values()) else cut_again
        splits[name] = split.replace(pieces=pieces, ledger=split.ledger + changes[name] + counted)
        if not len(pieces):
            room = sequences.room(split.pieces, contents.manifest)
            raise VarprepError(
                f"{limit.flag} leaves no {name} example: {losses(changes[name])}. Their lengths are "
                f"{room.min():,} to {room.max():,}. Raise the width, or change --overflow."
            )
    fitted = contents.replace(splits=splits)
    if limit.width == 2 and any(change.split and change.all_dropped for change in changes.values()):
        fitted = fitted.warning(f"at {limit.flag}, each text of odd length loses a token. A width of 3 loses none.")
    return fitted.warning(*_loss_warning(contents, changes[TRAIN], limit)), changes


def _loss_warning(given: Contents, change: Ledger, limit: Limit) -> list[str]:
    """One line about the source that has lost the most, if that is much. A large source would hide a small one's."""
    manifest, pieces, harms = given.manifest, given.train.pieces, []
    if not (change.cut or change.dropped):
        return []
    held = pieces.counts()
    for source, own in enumerate(change.by_source(len(manifest.sources))):
        if had := held.get(source):
            harmed = (own.cut + own.all_dropped).examples / had.examples, own.lost.trained / max(had.trained, 1)
            harms += [(max(harmed), *harmed, source)] if max(harmed) > _WARN_ABOVE else []
    if not harms:
        return []
    _, examples, trained, source = max(harms)
    own_pieces = pieces.only("source", "plain", "prompt", "tail")
    own_pieces = own_pieces.take(large.where(lambda number: number == source, pieces.source))
    used = limit.rule(manifest, plain=bool(own_pieces.plain.all()) and not manifest.is_preference)
    others = words.either(
        rule for rule in _CHOICES["text" if own_pieces.plain.all() else manifest.kind] if rule != used
    )
    room = large.copy(sequences.room(own_pieces, manifest))
    needed = int(np.quantile(room, 1 - _WARN_ABOVE, method="higher", overwrite_input=True))
    if needed > limit.width:
        remedy = f"A width of {needed:,} holds 95% of them whole; or pass --overflow {others}."
    elif (longest := int(room.max())) > limit.width and trained > _WARN_ABOVE:
        remedy = f"The longest has {longest:,} tokens. Raise the width, or pass --overflow {others}."
    else:
        remedy = "Most of those fit; see why with `varprep show`."
    whose = f" of {manifest.sources[source].name}" if len(manifest.sources) > 1 else ""
    more = f" {words.counted(len(harms) - 1, 'other source')} lost over 5% too." if len(harms) > 1 else ""
    return [
        f"{words.percent(examples, 1)} of the examples{whose} were cut or dropped at {limit.flag}, with "
        f"{words.percent(trained, 1)} of the trained tokens. {remedy}{more}"
    ]


def losses(change: Ledger) -> str:
    """The examples that a stage split, cut or dropped, as a line of its summary. Empty if there were none."""
    parts = []
    if change.split:
        pieces = change.split.examples + change.extra_pieces
        parts.append(f"split {words.counted(change.split.examples, 'example')} into {pieces:,} pieces")
    if change.cut:
        parts.append(f"cut {_amount(change.cut)}")
    parts += [f"dropped {_amount(count)}: {reason}" for reason, count in change.dropped.items()]
    return "; ".join(parts)


def _amount(count: Count) -> str:
    return f"{words.counted(count.examples, 'example')} ({words.counted(count.tokens, 'token')})" if count else "0"


def _fit(split: Split, limit: Limit, manifest: Manifest) -> tuple[Pieces, Ledger, Ledger]:
    """The pieces that fit, what that changed, and the correction for those cut that an earlier stage had cut."""
    change, cut_again = Ledger(), Ledger()

    def fitted(some: Pieces) -> Pieces:
        nonlocal change, cut_again
        pieces, ledger, again = _fit_some(some, split, limit, manifest)
        change, cut_again = change + ledger, cut_again + again
        return pieces

    return split.pieces.changed_by(fitted), change, cut_again


def _fit_some(original: Pieces, split: Split, limit: Limit, manifest: Manifest) -> tuple[Pieces, Ledger, Ledger]:
    pieces = original
    too_long = np.flatnonzero(sequences.room(pieces, manifest) > limit.width)
    reasons, to_split = {}, np.zeros(len(pieces), bool)
    for plain in (True, False):
        chosen = too_long[pieces.plain[too_long] == plain]
        if not len(chosen) or (rule := limit.rule(manifest, plain=plain)) == "keep":
            continue
        if rule == "error":
            raise _too_long(split.pieces, limit, manifest)
        if rule == "split":
            to_split[chosen] = True
        elif rule == "drop":
            reasons[TOO_LONG] = too_long
        else:
            pieces = pieces.patch(chosen, _shortened(pieces.take(chosen), rule, limit.width, split, manifest))
    reasons[NO_WHOLE_TURN] = np.flatnonzero(pieces.length == 0)
    reasons[NO_TRAINED_TOKEN] = np.flatnonzero(cutting.untrained(pieces, manifest))
    if manifest.kind == "pairs":
        reasons["equal sides"] = np.flatnonzero(cutting.equal_sides(pieces, split.tokens))

    change, kept = Ledger(), np.ones(len(pieces), bool)
    for reason, chosen in reasons.items():
        change += dropping(reason, original.counts(chosen[kept[chosen]]))
        kept[chosen] = False
    cut = too_long[kept[too_long] & (pieces.length[too_long] < original.length[too_long])]
    left = pieces.counts(cut)
    lost = {source: count - left[source] + Count(count.examples) for source, count in original.counts(cut).items()}
    change += Ledger.of_counts(lost, lambda count: Ledger(cut=count))
    were_short = original.counts(cut[original.length[cut] < original.full_length[cut]])
    if not kept.all():
        pieces, to_split = pieces.take(np.flatnonzero(kept)), to_split[kept]
    if to_split.any():
        pieces, divided = cutting.divide(pieces, split_long(pieces.length, limit.width, to_split))
        change += divided
        if not pieces.trained.all():  # only at a width of 2, where an odd length must leave one token over
            change += dropping(NO_TRAINED_TOKEN, pieces.counts(pieces.trained == 0))
            pieces = pieces.take(np.flatnonzero(pieces.trained))
    return pieces, change, Ledger.of_counts(were_short, lambda count: Ledger(cut=Count(-count.examples)))


def _shortened(pieces: Pieces, rule: str, width: int, split: Split, manifest: Manifest) -> Pieces:
    pieces = cutting.with_last_answer(pieces, split.tokens, manifest)  # older versions stored that of a removed one
    none: Ints = np.zeros(len(pieces), np.int32)
    bos = cutting.leading_bos(pieces, split.tokens, manifest) if rule.startswith("truncate-") else none
    if rule == "turns":
        cuts = Cuts(none, pieces.length - last_within(*cutting.turn_ends(pieces), width), none)
    elif rule == "truncate-left" and not manifest.is_preference:
        cuts = Cuts(pieces.length - width, none, none)
    else:
        side = sequences.longest_side(pieces, manifest, width)
        least_prompt = {"truncate": pieces.prompt, "truncate-prompt": none + side // 2, "truncate-left": bos + 1}[rule]
        cuts = shorten(pieces.length, pieces.prompt, pieces.tail, side, least_prompt)
    cuts = cutting.past_bos(pieces, cuts, bos, split.tokens, manifest)
    return cutting.cut(pieces, cuts, bos, split.tokens, manifest)


def _too_long(pieces: Pieces, limit: Limit, manifest: Manifest) -> VarprepError:
    pieces = pieces.take(large.where(lambda room: room > limit.width, sequences.room(pieces, manifest)))
    source, room = manifest.inputs[pieces.file[0]], sequences.room(pieces, manifest)
    others = f", as do {len(pieces) - 1:,} more (the longest has {room.max():,})" if len(pieces) > 1 else ""
    return VarprepError(
        f"{source.name} {source.unit} {pieces.line[0]}: {room[0]:,} tokens exceed {limit.flag}{others}. "
        f"Raise it, or pass --overflow {_CHOICES[manifest.kind][0]}."
    )
