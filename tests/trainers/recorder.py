"""Watches any subclass of transformers' `Trainer` from the model's side, after its sampler and its collator."""

from transformers import TrainerCallback


class Recorder(TrainerCallback):
    def __init__(self):
        self.report = {"batches": [], "eval_batches": [], "losses": [], "eval_losses": [], "steps": 0}

    def on_train_begin(self, args, state, control, model, **_):
        model.get_input_embeddings().register_forward_pre_hook(self._see)

    def _see(self, module, inputs):
        self.report["batches" if module.training else "eval_batches"].append(inputs[0].tolist())

    def on_log(self, args, state, control, logs, **_):
        self.report["steps"] = state.global_step
        for key, name in (("loss", "losses"), ("eval_loss", "eval_losses")):
            if key in logs:
                self.report[name].append(logs[key])
        if "train_loss" in logs:
            self.report["mean_loss"] = logs["train_loss"]
