"""One rank of a training loop on `loader`, which saves after each step and resumes from the last checkpoint."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as distributed

from tests.trainers.programs.jobs import serve
from varprep.integrations.torch import loader


def work(job):
    batches, home, trained = loader(job["folder"], num_workers=1), Path(job["home"]), []
    if (home / "checkpoint-0").exists():
        batches.load_state_dict(torch.load(home / "checkpoint-0")["loader"])
    for batch in batches:
        trained.append(batch["input_ids"].tolist())
        step, rest = divmod(len(trained) * len(batch["input_ids"]) * distributed.get_world_size(), job["step_rows"])
        if rest and step == job.get("killed_in"):
            os.kill(os.getpid(), signal.SIGKILL)
        if not rest and "killed_in" in job:
            torch.save(
                {"loader": batches.state_dict(), "trained": trained}, home / f"checkpoint-{distributed.get_rank()}"
            )
            distributed.barrier()
    return trained


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    serve(work)
    distributed.barrier()
