"""A dataset as the files of other trainers. A new format is one module and one entry in `write.FORMATS`."""
