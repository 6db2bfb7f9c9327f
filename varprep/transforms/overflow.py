"""Has each example's kind cut it to a width, as `--overflow` says, and accounts for what that costs."""

import math

import numpy as np

from varprep.base import hashes, large, words
from varprep.base.arrays import Bools, Ints, run_sums, total
from varprep.base.frozen import frozen
from varprep.errors import UsageError, VarprepError
from varprep.model import row_costs
from varprep.model.contents import Contents, Split
from varprep.model.kinds import kind_named
from varprep.model.kinds.example_kind import Cut, ExampleKind
from varprep.model.ledger import NO_WHOLE_TURN, TOO_LONG, Count, Ledger, ledger_of_dropped
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.pieces import Pieces

_WARN_ABOVE = 0.05


@frozen
class Limit:
    width: int
    overflow: str | None
    flag: str
    """The width as the user gave it, such as "--seq-len 2048"."""
    for_text: str
    """What happens to plain text when `overflow` is None or is meant for chats. "keep" leaves it whole."""

    def rule(self, kind: ExampleKind, manifest: Manifest) -> str:
        if self.overflow in kind.overflow_rules:
            return self.overflow
        return self.for_text if kind.is_plain else kind.default_overflow(has_images=bool(manifest.images))


def _kind_of(manifest: Manifest, *, plain: bool) -> ExampleKind:
    """Text that was mixed with other examples is still cut as text."""
    return kind_named("text") if plain else manifest.example_kind


def check(manifest: Manifest, overflow: str | None) -> None:
    kind = manifest.example_kind
    splits_its_text = overflow == "split" and any(source.shape == "text" for source in manifest.sources)
    if overflow and overflow not in kind.overflow_rules and not splits_its_text:
        choices = words.either(kind.overflow_rules)
        raise UsageError(f"--overflow {overflow} does not apply to {kind.noun}. Choose {choices}.")


def fit(contents: Contents, limit: Limit) -> tuple[Contents, dict[str, Ledger]]:
    """Examples of at most the width that each have a trained token, and what each split's ledger gained."""
    splits, changes = {}, {}
    for name, split in contents.splits.items():
        pieces, changes[name], cut_again = _fit(split, limit, contents.manifest)
        # An example that two stages cut counts once. After a split that can't be told, as its pieces look cut.
        counted = Ledger() if any(each.ledger.split for each in contents.splits.values()) else cut_again
        splits[name] = split.replace(pieces=pieces, ledger=split.ledger + changes[name] + counted)
        if not len(pieces):
            room = row_costs.required_width(split.pieces, contents.manifest)
            raise VarprepError(
                f"{limit.flag} leaves no {name} example: {losses(changes[name])}. Their lengths are "
                f"{room.min():,} to {room.max():,}. Raise the width, or change --overflow."
            )
    fitted = contents.replace(splits=splits)
    if limit.overflow == "window" and any(split.pieces.window_stop.any() for split in splits.values()):
        fitted = fitted.with_manifest(has_windows=True)
    if limit.width == 2 and any(change.split and change.all_dropped for change in changes.values()):
        fitted = fitted.with_warning(
            f"at {limit.flag}, each text of odd length loses a token. A width of 3 loses none."
        )
    if contents.manifest.images and (changes[TRAIN].cut or changes[TRAIN].split):
        fitted = fitted.with_warning(*_lost_images_warning(fitted.train.pieces, contents.train.pieces, limit))
    return fitted.with_warning(*_loss_warning(contents, changes[TRAIN], limit)), changes


def _lost_images_warning(pieces: Pieces, before: Pieces, limit: Limit) -> list[str]:
    """A cut at the end takes the answers about an image along. One further up leaves them without it."""

    def images_before(some: Pieces, stops: Ints) -> Ints:
        segments = some.segments
        is_before = segments.repeated(some.offset) + segments.offsets < segments.repeated(stops)
        return run_sums((segments.image != 0) & is_before, segments.counts)

    def keys(some: Pieces) -> Ints:
        return some.compute(lambda part: hashes.of_columns(part.source, part.example, part.copy, part.hash))

    cut, count = pieces.filter(pieces.length < pieces.full_length), 0
    known = keys(before)
    order = large.argsort(known)
    known = large.take(known, order)
    for some in (cut[chunk] for chunk in cut.chunks() if len(cut)):
        stops = some.last_span()[1]
        whole = before.take(order[np.searchsorted(known, keys(some))])
        count += int(np.count_nonzero(images_before(some, stops) < images_before(whole, stops)))
    if not count:
        return []
    return [
        f"at {limit.flag}, {words.counted(count, 'example')} lost an image and kept an answer that follows it. "
        "Raise the width, lower the images' resolution with --processor-arg, or pass --overflow drop."
    ]


def _loss_warning(given: Contents, change: Ledger, limit: Limit) -> list[str]:
    """One line about the source that has lost the most, if that is much. A large source would hide a small one's."""
    manifest, pieces, harms = given.manifest, given.train.pieces, []
    if not (change.cut or change.dropped):
        return []
    held = pieces.counts()
    for source, own in enumerate(change.by_source(len(manifest.sources))):
        if had := held.get(source):
            # A window that only lacks turns has lost nothing that was to be trained.
            cut = Count() if limit.overflow == manifest.example_kind.dividing_rule == "window" else own.cut
            harmed = (cut + own.all_dropped).examples / had.examples, own.lost.trained / max(had.trained, 1)
            harms += [(max(harmed), *harmed, source)] if max(harmed) > _WARN_ABOVE else []
    if not harms:
        return []
    _, examples, trained, source = max(harms)
    own_pieces = pieces.only("source", "plain", "prompt")
    own_pieces = own_pieces.filter(pieces.source == source)
    kind = _kind_of(manifest, plain=bool(own_pieces.plain.all()))
    others = words.either(rule for rule in kind.overflow_rules if rule not in (limit.rule(kind, manifest), "window"))
    room = np.sort(row_costs.required_width(own_pieces, manifest))
    needed = int(room[math.ceil((1 - _WARN_ABOVE) * (len(room) - 1))])
    whose = f" of {manifest.sources[source].name}" if len(manifest.sources) > 1 else ""
    more = f" {words.counted(len(harms) - 1, 'other source')} lost over 5% too." if len(harms) > 1 else ""
    if answers := change.by_source(len(manifest.sources))[source].lost_answers:
        return [
            f"no window of {limit.flag} has room for {words.counted(answers, 'answer')}{whose}, with "
            f"{words.percent(trained, 1)} of the trained tokens. `varprep stats` shows what wider rows would keep."
            f"{_savings(own_pieces, kind, limit, manifest)}{more}"
        ]
    if needed > limit.width:
        remedy = f"A width of {needed:,} holds 95% of them whole; or pass --overflow {others}."
    elif (longest := int(room.max())) > limit.width and trained > _WARN_ABOVE:
        remedy = f"The longest has {longest:,} tokens. Raise the width, or pass --overflow {others}."
    else:
        remedy = "Most of those fit; see why with `varprep show`."
    if "`varprep show`" not in remedy:
        remedy += _savings(own_pieces, kind, limit, manifest)
    return [
        f"{words.percent(examples, 1)} of the examples{whose} were cut or dropped at {limit.flag}, with "
        f"{words.percent(trained, 1)} of the trained tokens. {remedy}{more}"
    ]


def _savings(pieces: Pieces, kind: ExampleKind, limit: Limit, manifest: Manifest) -> str:
    """What would train more of these pieces at the same width, if anything."""
    from varprep.model.kinds.windows import has_spare_turns

    too_long = pieces.filter(_is_long(pieces, limit, manifest))
    has_turns, advice = any(has_spare_turns(too_long[chunk]) for chunk in too_long.chunks()), ""
    if has_turns and kind.dividing_rule == "window" and limit.rule(kind, manifest) != "window":
        advice += " --overflow window keeps answers whole, and leaves out earlier turns instead."
    if image_tokens := total(too_long.image_tokens):
        share = words.percent(image_tokens, total(too_long.length))
        advice += f" Images are {share} of the long ones' tokens: `tokenize --processor-arg` lowers their resolution."
    if manifest.has_trees or manifest.images or kind.why_not_packed:
        return advice
    if len(kind.sides) > 1:
        return f"{advice} `pack --share-prefixes` holds a pair's prompt once, so it needs less room."
    if has_turns:
        return f"{advice} `pack --share-prefixes` stores a shared prefix only once, so wide rows cost less."
    return advice


def losses(change: Ledger) -> str:
    """The examples that a stage split, cut or dropped, as a line of its summary. Empty if there were none."""
    parts = []
    if change.split:
        pieces = change.split.examples + change.extra_pieces
        parts.append(f"split {words.counted(change.split.examples, 'example')} into {pieces:,} pieces")
    if change.context:
        parts.append(f"windows repeat {words.counted(change.context.tokens, 'token')} as context")
    if change.lost_answers:
        parts.append(f"no window has room for {words.counted(change.lost_answers, 'answer')}")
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
        pieces, ledger, again = fit_some(some, split, limit, manifest)
        change, cut_again = change + ledger, cut_again + again
        return pieces

    return split.pieces.map(fitted), change, cut_again


def fit_some(original: Pieces, split: Split, limit: Limit, manifest: Manifest) -> tuple[Pieces, Ledger, Ledger]:
    """`_fit` for some of a split's pieces, which are few enough for plain NumPy."""
    pieces = original
    too_long = np.flatnonzero(_is_long(pieces, limit, manifest))
    reasons, to_divide = {}, []
    pair_align = manifest.rows.align if manifest.rows and manifest.sides_in_row > 1 else None
    for plain in (False, True):
        chosen, kind = too_long[pieces.plain[too_long] == plain], _kind_of(manifest, plain=plain)
        if not len(chosen) or (rule := limit.rule(kind, manifest)) == "keep":
            continue
        if rule == "error":
            raise _too_long(split.pieces, limit, manifest)
        if rule == limit.overflow == "window":
            _require_roles(pieces.take(chosen), limit, manifest)
        request = Cut(rule, limit.width, split.tokens, manifest.tokenizer.bos_id, pair_align, manifest.has_trees)
        if rule == "drop":
            reasons[TOO_LONG] = too_long
        elif rule == kind.dividing_rule:
            to_divide.append((plain, kind, request))  # last, since it changes the pieces' indexes
        else:
            pieces = pieces.patch(chosen, kind.shorten(pieces.take(chosen), request))
    reasons[NO_WHOLE_TURN] = np.flatnonzero(pieces.length == 0)
    for reason, marks in manifest.example_kind.unusable(pieces, split.tokens).items():
        reasons[reason] = np.flatnonzero(marks)

    change, kept = Ledger(), np.ones(len(pieces), bool)
    for reason, chosen in reasons.items():
        change += ledger_of_dropped(reason, original.counts(chosen[kept[chosen]]))
        kept[chosen] = False
    cut = too_long[kept[too_long] & (pieces.length[too_long] < original.length[too_long])]
    left = pieces.counts(cut)
    lost = {source: count - left[source] + Count(count.examples) for source, count in original.counts(cut).items()}
    change += Ledger.of_counts(lost, lambda count: Ledger(cut=count))
    cut_again = _cut_again(original, cut)
    if not kept.all():
        pieces = pieces.take(np.flatnonzero(kept))
    for plain, kind, request in to_divide:
        if len(pieces) and (is_long := _is_long(pieces, limit, manifest) & (pieces.plain == plain)).any():
            divided = kind.divide(pieces, is_long, request)
            cut_again += _cut_again(pieces, divided.shortened)
            pieces, change = divided.pieces, change + divided.change
    return pieces, change, cut_again


def _is_long(pieces: Pieces, limit: Limit, manifest: Manifest) -> Bools:
    return row_costs.required_width(pieces, manifest) > limit.width


def _cut_again(pieces: Pieces, cut: Ints) -> Ledger:
    """A negative count of the `cut` pieces that an earlier stage had already cut."""
    were_short = pieces.counts(cut[pieces.length[cut] < pieces.full_length[cut]])
    return Ledger.of_counts(were_short, lambda count: Ledger(cut=Count(-count.examples)))


def _require_roles(pieces: Pieces, limit: Limit, manifest: Manifest) -> None:
    from varprep.model.kinds.windows import has_roles

    if len(unknown := np.flatnonzero(~has_roles(pieces))):
        source, line = manifest.inputs[pieces.file[unknown[0]]], pieces.line[unknown[0]]
        raise VarprepError(
            f"{source.name} {source.unit} {line} exceeds {limit.flag}, and --overflow window can't find its turns: it "
            "was given as ids, or stored in format 1 or 2. Tokenize its messages, or pass --overflow truncate."
        )


def _too_long(pieces: Pieces, limit: Limit, manifest: Manifest) -> VarprepError:
    pieces = pieces.filter(_is_long(pieces, limit, manifest))
    source, room = manifest.inputs[pieces.file[0]], row_costs.required_width(pieces, manifest)
    others = f", as do {len(pieces) - 1:,} more (the longest has {room.max():,})" if len(pieces) > 1 else ""
    kind = manifest.example_kind
    rule = kind.dividing_rule or kind.default_overflow(has_images=bool(manifest.images))  # dividing loses least
    return VarprepError(
        f"{source.name} {source.unit} {pieces.line[0]}: {room[0]:,} tokens exceed {limit.flag}{others}. "
        f"Raise it, or pass --overflow {rule}."
    )
