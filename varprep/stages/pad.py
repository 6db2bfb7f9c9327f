"""`pad`: put one example in each row, and pad it to the width."""

from varprep.model.contents import Contents
from varprep.model.manifest import Manifest
from varprep.options.stages import PadOptions
from varprep.plan.rows import Rows
from varprep.runtime.resources import Resources
from varprep.transforms import row_fitting


def check(manifest: Manifest, options: PadOptions) -> None:
    row_fitting.shape(manifest, options, None)


def apply(contents: Contents, options: PadOptions, resources: Resources) -> Contents:
    shape = row_fitting.shape(contents.manifest, options, None)
    fitted, changes = row_fitting.fit(contents, options, shape)
    splits = {
        name: row_fitting.in_rows(split, Rows.singles(len(split)), shape.width) for name, split in fitted.splits.items()
    }
    return row_fitting.finish(contents, fitted.replace(splits=splits), shape, changes)
