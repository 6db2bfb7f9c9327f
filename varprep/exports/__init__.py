"""A dataset as the files of other trainers. A new format is one module and one entry in `write.FORMATS`."""

from varprep.dataset import DatasetLike, resolve
from varprep.options.export import ExportOptions
from varprep.options.function import public


def _export(dataset: DatasetLike, options: ExportOptions) -> None:
    from varprep.exports import write
    from varprep.stages.driver import summarize
    from varprep.transfer.job import open_job
    from varprep.transfer.load import load

    given = resolve(dataset)
    with open_job(options) as job:
        contents = load(given, job, lambda head: write.check(head, options)) if isinstance(given, str) else given
        job.protect(contents.read_from)
        summarize(write.write(contents, options, job), job)


export = public("export", ExportOptions, _export)
