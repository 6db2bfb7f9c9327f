"""One rank of a run under accelerate."""

import datasets
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import varprep
from tests.trainers import families, handing, hugging, tiny
from tests.trainers.programs.jobs import serve
from varprep.integrations.torch import loader
from varprep.integrations.transformers import check_trainer


def stream(folder):
    return datasets.load_dataset(folder, streaming=True)


def in_one_call(job):
    """Train through `trainer_inputs`. With `descend`, report the one step's loss and gradients."""
    model = families.build(job["family"]) if "family" in job else tiny.load(job["model"])
    parts = {"ref_model": families.build(job["reference"])} if "reference" in job else {}
    if "count_labels" in job:
        parts["compute_metrics"] = handing.count_labels
    if "own_loss" in job:
        parts["compute_loss_func"] = handing.summed_loss
    trainer = handing.build(job["trainer"], job["folder"], model, parts, **job.get("arguments", {}))
    if "evaluate" in job:
        return trainer.evaluate()
    check_trainer(trainer, job["folder"])
    if "descend" not in job:
        return handing.train(trainer)
    loss, gradients = handing.descend(trainer)
    return {"loss": loss, "gradients": gradients.tolist()}


def refusal(call):
    try:
        call()
    except varprep.UsageError as error:
        return str(error)
    return ""


def prepare_loaders(folder):
    """It must be the first job, since only that runs before torch.distributed begins."""
    early, accelerator = loader(folder), Accelerator(cpu=True)
    batches, resumed = accelerator.prepare(loader(folder), loader(folder))
    next(batches.steps())
    resumed.load_state_dict(batches.state_dict())
    return {
        "batches": [batch["input_ids"].tolist() for batch in batches],
        "resumed": [step.number for step in resumed.steps()],
        "early": refusal(lambda: iter(early)),
        "whole": refusal(lambda: accelerator.prepare(loader(folder, world_size=1))),
    }


def work(job):
    if "prepare" in job:
        return prepare_loaders(job["prepare"])
    if "trainer" in job:
        return in_one_call(job)
    load = stream if job.get("streaming") else datasets.load_from_disk
    if "code" in job:
        return hugging.train(job["code"], job["model"], load=load, check=job["folder"], **job.get("arguments", {}))
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=job.get("dispatch")))
    batches = DataLoader(load(job["folder"])["train"].with_format("torch"), batch_size=job["batch_size"])
    return {"batches": [batch["input_ids"].tolist() for batch in accelerator.prepare(batches)]}


if __name__ == "__main__":
    serve(work)
