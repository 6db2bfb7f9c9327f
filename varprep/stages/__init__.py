"""One module for each stage, which wires the layers below.

`apply(contents, options)` plans and moves no token. `check(manifest, options)` refuses a wrong call from the manifest
alone, so that a pipeline fails before its first stage has finished.
"""
