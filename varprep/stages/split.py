"""Hold out a validation split."""

import functools

import numpy as np

from varprep.base import digests, words
from varprep.base.arrays import Bools, Ints
from varprep.curate.example_text import TextReader
from varprep.curate.identity import column_hashes, record_numbers
from varprep.curate.prompts import piece_prompts, prompt_hashes
from varprep.curate.scan import Scanner
from varprep.curate.whole_examples import WholeExamples, identities
from varprep.encode.records.field_values import key_for
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import Contents, Split
from varprep.model.history import held_out_before, trained_before
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, VALIDATION, Manifest
from varprep.options.stages import SplitOptions
from varprep.plan.holdout import Unsplittable, connected_groups, earliest_copies, hold_out, largest_group, wanted_count
from varprep.runtime.resources import Resources
from varprep.transforms.merging import join
from varprep.transforms.planner import continuing

EXAMPLE, PROMPT = "example", "prompt"
_LARGE_GROUP = 20


def check(manifest: Manifest, options: SplitOptions) -> None:
    _group_keys(manifest, options)


def _group_keys(manifest: Manifest, options: SplitOptions) -> list[str]:
    """What joins examples: `PROMPT` and the names of kept columns. None of them for `--by example`."""
    found = []
    for by in options.by or [PROMPT if manifest.has_mask else EXAMPLE]:
        if by == PROMPT and not manifest.has_mask:
            raise UsageError("--by prompt needs prompts and answers, and this is plain text. Drop it.")
        if not (name := by if by in (EXAMPLE, PROMPT) else key_for(by, manifest.kept_columns)):
            known = words.either([EXAMPLE, PROMPT, *manifest.kept_columns])
            raise UsageError(f"--by takes {known}. To group by a column, pass --keep {by} to `tokenize`.")
        if name != EXAMPLE and name not in found:
            found.append(name)
    return found


def _groups(contents: Contents, grouping: list[str], resources: Resources) -> Ints:
    """A hash for each piece. Equal examples and the examples of one record always have the same."""
    pieces = contents.train.pieces
    keys = [pieces.compute(record_numbers)] if pieces.sibling.any() else []
    if PROMPT in grouping:
        scanner = Scanner(resources, digests.of_values(contents.manifest.fingerprint, SplitOptions.NAME))
        examples = WholeExamples.of(pieces, contents.train.tokens)
        keys.append(piece_prompts(examples, prompt_hashes({TRAIN: examples}, TextReader.of(contents), scanner)[TRAIN]))
    keys += [pieces.compute(functools.partial(column_hashes, name=by)) for by in grouping if by != PROMPT]
    return connected_groups(pieces.hash, *keys)


def apply(contents: Contents, options: SplitOptions, resources: Resources) -> Contents:
    train, pieces, grouping = contents.train, contents.train.pieces, _group_keys(contents.manifest, options)
    examples, groups = pieces.compute(identities), _groups(contents, grouping, resources)
    by = " and ".join(grouping) or EXAMPLE
    earlier_messages = len(contents.messages)
    contents = continuing.add_history(contents, options.after, resources)
    try:
        if contents.manifest.history:
            contents, leaves = _after(contents, groups, examples, options)
        else:
            leaves = hold_out(groups, examples, pieces.source, options.validation, options.seed)
            contents = _checked_count(contents, examples, leaves, by, options)
            if by == PROMPT:
                contents = contents.with_warning(*_large_group(contents, groups, leaves))
    except Unsplittable as error:
        raise VarprepError(f"{error} {_one_group(by, has_siblings=bool(pieces.sibling.any()))}") from None

    # What a blend repeated leaves train with its example, but would weigh on the validation loss once for each copy.
    leaving = pieces.filter(leaves)
    is_first = earliest_copies(examples[leaves], leaving.copy)
    held, repeats = leaving.filter(is_first), leaving.count(~is_first).examples
    change = Ledger.of_counts(held.counts(), lambda count: Ledger(held_out=count))
    change += Ledger.of_counts(leaving.counts(~is_first), lambda count: Ledger(unused=count))
    rest = train.replace(pieces=pieces.filter(~leaves), ledger=train.ledger + change)
    validation = Split(held, train.tokens, Ledger.of_counts(held.counts(), lambda count: Ledger(received=count)))
    count, group_count = _distinct(examples[leaves]), _distinct(groups[leaves])
    line = f"held out {words.counted(count, 'example')} ({words.counted(held.count().tokens, 'token')}) for validation"
    if by != EXAMPLE and group_count < count:
        line += f", in {words.counted(group_count, 'group')} by {by}"
    if earlier := contents.splits.get(VALIDATION):
        validation = join([earlier, validation], contents.manifest)
        line += f", besides the {len(earlier):,} that it had"
    if repeats:
        line += f"; left out the blend's {words.counted(repeats, 'repeat')} of them"
    result = contents.replace(splits={TRAIN: rest, VALIDATION: validation})
    return result.with_message(f"{line}; train keeps {len(rest):,}", at=earlier_messages).with_warning(
        *_without_validation(result)
    )


def _distinct(values: Ints) -> int:
    return len(np.unique(values))


def _one_group(by: str, *, has_siblings: bool) -> str:
    """Reads on from "all 100 examples"."""
    if by == PROMPT:
        return "begin with one prompt, so none can be held out. If that is only an opening, pass --by example."
    if by != EXAMPLE:
        return f"are one group by {by}, with their copies, so none can be held out. Run `dedup`, or change --by."
    if has_siblings:
        return (
            "are of chats that share one, such as an opening exchange, so no chat can be held out whole. Give that "
            "answer the weight 0, or name a file of other chats with `tokenize --validation-input`."
        )
    return "are the same, so none can be held out from training. Add data."


def _checked_count(contents: Contents, examples: Ints, leaves: Bools, by: str, options: SplitOptions) -> Contents:
    """Large groups may allow no count that is near the one that was asked for."""
    if by == EXAMPLE:
        return contents
    held, count = _distinct(examples[leaves]), _distinct(examples)
    wanted = wanted_count(options.validation, count)
    if wanted / 2 <= held <= max(2 * wanted, wanted + 10):
        return contents
    fault = f"the groups by {by} are so large that {held:,} examples are the nearest to {wanted:,}."
    if not options.by and held > max(10 * wanted, count / 10):
        raise VarprepError(f"{fault} Pass --by prompt to hold out so many, or --by example.")
    return contents.with_warning(f"{fault} Pass --by example if they need not stay together.")


def _large_group(contents: Contents, groups: Ints, leaves: Bools) -> list[str]:
    """Validation is no fair sample if much of the data has one prompt, since that all falls on one side."""
    pieces, (group, size) = contents.train.pieces, largest_group(groups)
    if size < max(_LARGE_GROUP, len(pieces) / 4):
        return []
    first = int(np.argmax(groups == group))
    file = contents.manifest.inputs[pieces.file[first]]
    return [
        f"{words.percent(size, len(pieces))} of the examples begin like {file.name} {file.unit} {pieces.line[first]}, "
        f"so {TRAIN if leaves[first] else VALIDATION} has none of those. If that is only an opening, pass --by example."
    ]


def _without_validation(contents: Contents) -> list[str]:
    sources, held = contents.manifest.sources, contents.splits[VALIDATION].pieces.counts()
    if not (bare := [sources[number].name for number in sorted(contents.train.pieces.counts().keys() - held.keys())]):
        return []
    return [
        f"validation has no example of {words.some(bare)}. Each source needs two groups that no run has trained, "
        "and --validation one example for it."
    ]


def _after(contents: Contents, groups: Ints, examples: Ints, options: SplitOptions) -> tuple[Contents, Bools]:
    """Choose the pieces to hold out, given what earlier runs trained and held out."""
    pieces = contents.train.pieces
    was_held = np.isin(pieces.hash, held_out_before(contents))
    was_trained = np.isin(pieces.hash, trained_before(contents).key)
    leaves = hold_out(groups, examples, pieces.source, options.validation, options.seed, (was_held, was_trained))
    after = continuing.describe_history(contents.manifest)
    if not leaves.any():
        raise VarprepError(f"{after}, no untrained example is left to hold out. Add data, or drop `split`.")
    if leaves.all():
        raise VarprepError(f"{after}, every example is one that was held out. Add data to train on.")
    kept, held = _distinct(examples[leaves & was_held]), _distinct(examples[leaves])
    contents = contents.with_message(f"{after}: {words.counted(kept, 'validation example')} stay held out")
    if held < options.validation and (leaves | was_trained).all():
        contents = contents.with_warning(
            f"only {words.counted(held, 'example')} can be held out. The others were trained."
        )
    return contents, leaves
