"""A dataset as the files of other trainers. A new format is a module here, and its name in `FORMAT_NAMES`."""
