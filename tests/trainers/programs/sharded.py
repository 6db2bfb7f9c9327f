"""One rank of a run under real DeepSpeed or FSDP, on the CPU."""

import importlib
import os

import accelerate
import torch
import transformers
from peft import LoraConfig

import varprep
from tests.trainers import handing, tiny, vision_families
from tests.trainers.programs.jobs import serve


def as_on_gpus():
    """accelerate offers these engines only on accelerators. They themselves run on the CPU, over gloo."""
    state = accelerate.PartialState
    state._prepare_backend = lambda *given, **options: ("gloo", accelerate.DistributedType.MULTI_GPU)
    state.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    # A faster reduction, which takes a minute to compile.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def work(job):
    """Train, evaluate and save. A refusal is reported."""
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or DDP is given the number of a GPU
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    settings, parts = {"use_cpu": False, "dataloader_pin_memory": False, **job["arguments"]}, {}
    if sizes := job.get("parallelism"):
        handler = accelerate.utils.DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
        settings["parallelism_config"] = accelerate.ParallelismConfig(**sizes, sp_handler=handler)
    name = job.get("trainer", "Trainer")
    args = handing.arguments(name, **settings)  # under ZeRO-3, a model that is loaded after these is sharded at once
    load = vision_families.load_model if job.get("sees_images") else tiny.load
    model, seen = load(job["model"]), set()
    if job.get("halved"):  # so that it differs from the stored one
        assert hasattr(model.lm_head.weight, "ds_tensor") == ("deepspeed" in settings)
        getattr(model.lm_head.weight, "ds_tensor", model.lm_head.weight).data.mul_(0.5)
    if size := job.get("embeddings"):
        model.resize_token_embeddings(size)
        parts["peft_config"] = LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"])
    try:
        trainer = handing.TRAINERS[name][0](**handing.trainer_inputs(job["folder"], model, args), **parts)
        compute_loss = trainer.compute_loss

        def watched(model, inputs, **options):
            seen.update(str(inputs[name].dtype) for name in ("loss_weights", "top") if name in inputs)
            return compute_loss(model, inputs, **options)

        trainer.compute_loss = watched
        report = {"loss": trainer.train().training_loss, "steps": trainer.state.global_step, "types": sorted(seen)}
    except varprep.VarprepError as error:
        return {"refusal": str(error)}
    if job.get("evaluate"):
        report["eval_loss"] = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    return report


if __name__ == "__main__":
    as_on_gpus()
    serve(work)
