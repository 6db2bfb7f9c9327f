"""The one way to write and read a dataset, in any layout, in a folder, an object store or a pipe."""
