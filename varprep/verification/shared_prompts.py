"""The validation examples that `split --by prompt` would have kept with some of train."""

import numpy as np

from varprep.base import digests, large
from varprep.curate.example_text import TextReader
from varprep.curate.prompts import NO_PROMPT, prompt_hashes
from varprep.curate.scan import Scanner
from varprep.curate.stored_examples import stored_examples
from varprep.curate.whole_examples import identities
from varprep.model.manifest import TRAIN, VALIDATION
from varprep.runtime.resources import Resources
from varprep.store.store import Store


def prompts_in_both_splits(store: Store, resources: Resources) -> int:
    manifest = store.manifest
    if VALIDATION not in manifest.splits or not manifest.has_mask:
        return 0
    contents = store.load(resources)
    (held,) = (stored.examples for stored in stored_examples(contents.splits[VALIDATION], VALIDATION, manifest))
    phases = stored_examples(contents.train, TRAIN, manifest)
    parts = {VALIDATION: held} | {f"{TRAIN} {number}": stored.examples for number, stored in enumerate(phases, 1)}
    scanner = Scanner(resources, digests.of_values(manifest.fingerprint, "verify"))
    asked, *trained = prompt_hashes(parts, TextReader.of(contents), scanner).values()
    shared = large.concatenate(large.compute(np.extract, large.isin(some, asked), some) for some in trained)
    leaked = large.where(lambda prompt, is_shared: is_shared & (prompt != NO_PROMPT), asked, large.isin(asked, shared))
    return len(large.unique(large.compute(lambda some: identities(held.firsts.take(some)), leaked)))
