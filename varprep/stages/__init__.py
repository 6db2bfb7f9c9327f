"""One module for each stage of `varprep.options.stages.STAGES`.

`apply(contents, options, resources)` gives a new plan and moves no token. An optional `check(manifest, options)`
refuses a wrong call from the manifest alone, so that a pipeline fails before its first stage has finished.
"""
