"""Keep the first of each set of equal, or nearly equal, examples."""

from typing import Any

import numpy as np

from varprep.curate.exact import exact_copies
from varprep.curate.whole_examples import CopyPairs, WholeExamples
from varprep.errors import UsageError
from varprep.model.contents import Contents
from varprep.model.ledger import DUPLICATE, IN_VALIDATION, NEAR_DUPLICATE, SAME_PROMPT
from varprep.model.manifest import TRAIN, VALIDATION, Manifest
from varprep.options.curating import DedupOptions
from varprep.runtime.resources import Resources
from varprep.transforms import removing
from varprep.transforms.merging import join

_LARGE_CLUSTER = 20


def check(manifest: Manifest, options: DedupOptions) -> None:
    if options.by == "prompt" and not manifest.has_mask:
        raise UsageError("--by prompt needs prompts and answers, and this is plain text. Drop it.")


def apply(contents: Contents, options: DedupOptions, resources: Resources) -> Contents:
    removing.check_rejects(contents, options, resources)
    # Validation comes first, so that train loses what both hold.
    validation, both = contents.splits.get(VALIDATION), contents.train
    if validation:
        both = join([validation, both], contents.manifest)
    examples, held_pieces = WholeExamples.of(both.pieces, both.tokens), len(validation or ())
    held_out = len(WholeExamples.of(validation.pieces, validation.tokens)) if validation else 0
    by_prompt = options.by == "prompt"
    compared = examples.prompts() if by_prompt else examples
    scanner = removing.scanner_for(contents, options, resources)

    exact = exact_copies(compared, held_out, scanner, ids_only=by_prompt)
    found = {SAME_PROMPT if by_prompt else DUPLICATE: exact}
    if options.near:
        from varprep.curate.example_text import TextReader
        from varprep.curate.near import near_copies

        reader = TextReader.of(contents)
        found[NEAR_DUPLICATE] = near_copies(compared, exact, options.near, reader, scanner, are_prompts=by_prompt)

    def removed(reason: str, pairs: CopyPairs, first_piece: int) -> removing.Removed:
        pieces, pairs = pairs.by_piece(examples)

        def matched(some: slice) -> list[dict[str, Any]]:
            places = removing.origins(examples.firsts.take(pairs.earlier[some]), contents.manifest)
            alike = pairs.similarity[some].tolist()
            return [place | {"similarity": round(value, 3)} for place, value in zip(places, alike, strict=True)]

        return removing.Removed(reason, pieces - first_piece, matched)

    removals: dict[str, list[removing.Removed]] = {VALIDATION: [], TRAIN: []}
    for reason, pairs in found.items():
        removals[VALIDATION].append(removed(reason, pairs.where(lambda later, _: later < held_out), 0))
        removals[TRAIN].append(removed(reason, pairs.where(lambda _, earlier: earlier >= held_out), held_pieces))
    leaked = CopyPairs.join(list(found.values())).where(
        lambda later, earlier: (earlier < held_out) & (later >= held_out)
    )
    removals[TRAIN].append(removed(IN_VALIDATION, leaked, held_pieces))
    remedy = "They are all in the validation split too. Validate on other records."
    result = removing.remove_examples(contents, removals, options, remedy)
    return _with_largest_cluster(result, found[NEAR_DUPLICATE], examples) if options.near else result


def _with_largest_cluster(contents: Contents, near: CopyPairs, examples: WholeExamples) -> Contents:
    """Texts that fill in one long form are near copies. The user may want to know."""
    copies = examples.firsts.new_column()
    np.add.at(copies, near.earlier, 1)
    if copies[kept := int(copies.argmax())] < _LARGE_CLUSTER:
        return contents
    file = contents.manifest.inputs[examples.firsts.file[kept]]
    line = f"the most near copies, {copies[kept]:,}, were of {file.name} {file.unit} {examples.firsts.line[kept]}"
    if copies[kept] < len(examples) / 4:
        return contents.with_message(line)
    return contents.with_warning(f"{line}. If those only share a long text, raise --near, or drop it.")
