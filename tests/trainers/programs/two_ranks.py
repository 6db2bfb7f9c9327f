"""One rank of a run under accelerate."""

import datasets
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from tests.trainers import hugging
from tests.trainers.programs.jobs import serve


def stream(folder):
    return datasets.load_dataset(folder, streaming=True)


def work(job):
    load = stream if job.get("streaming") else datasets.load_from_disk
    if "code" in job:
        return hugging.train(job["code"], job["model"], load=load, check=job["folder"], **job.get("arguments", {}))
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=job.get("dispatch")))
    loader = DataLoader(load(job["folder"])["train"].with_format("torch"), batch_size=job["batch_size"])
    return {"batches": [batch["input_ids"].tolist() for batch in accelerator.prepare(loader)]}


if __name__ == "__main__":
    serve(work)
