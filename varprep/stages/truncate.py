"""`truncate`: cut or drop the examples that exceed a length."""

from varprep.base import words
from varprep.model.contents import Contents, split_line
from varprep.model.manifest import Manifest
from varprep.options.stages import TruncateOptions
from varprep.runtime.resources import Resources
from varprep.transforms import overflow


def check(manifest: Manifest, options: TruncateOptions) -> None:
    overflow.check(manifest, options.overflow)


def apply(contents: Contents, options: TruncateOptions, resources: Resources) -> Contents:
    width = options.max_length
    fitted, changes = overflow.fit(
        contents, overflow.Limit(width, options.overflow, f"--max-length {width}", "truncate")
    )
    for name, split in contents.splits.items():
        limited = f"limited {words.counted(len(split), 'example')} to {width:,} tokens"
        fitted = fitted.with_message(
            split_line(name, f"{limited}: {overflow.losses(changes[name]) or 'none was longer'}")
        )
    return fitted
