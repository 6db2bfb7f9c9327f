"""Adds a stage to a dataset's record of how it was made."""

import dataclasses
from collections.abc import Sequence

from varprep.base import digests
from varprep.model.contents import Contents
from varprep.model.manifest import Stage
from varprep.model.privacy import public_manifest
from varprep.options.stages import StageOptions


def record_stage(contents: Contents, options: StageOptions, fingerprints: Sequence[str]) -> Contents:
    stage = Stage(options.NAME, options.recorded())
    if contents.manifest.fingerprint not in ("", *fingerprints):  # the stage read more than its datasets
        fingerprints = [*fingerprints, contents.manifest.fingerprint]
    result = contents.with_manifest(
        stages=(*contents.manifest.stages, stage),
        fingerprint=digests.of_values(fingerprints, dataclasses.asdict(stage)),
        recipe_key=None,
    )
    return result.replace(manifest=public_manifest(result.manifest).with_source_keys())
