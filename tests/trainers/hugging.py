"""Runs the Python that varprep prints for transformers and TRL, or that the docs give."""

import functools
import re

import datasets
import transformers
import trl

from tests.trainers import tiny
from tests.trainers.recorder import Recorder
from varprep.integrations.transformers import check_trainer

ON_THE_CPU = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "disable_tqdm": True,
}
_NAMES = {
    "load_from_disk": datasets.load_from_disk,
    **{name: getattr(transformers, name) for name in ("Trainer", "TrainingArguments", "default_data_collator")},
    **{name: getattr(trl, name) for name in ("SFTTrainer", "SFTConfig", "DPOConfig", "KTOConfig")},
}


def train(code, model_folder, *, names=_NAMES, load=None, check=None, **arguments):
    """Execute `code`, which builds `args` and `trainer`, then train and evaluate. Returns a `Recorder`'s report.

    `arguments` are added to those of `args`, and `load` stands in for `load_from_disk`. `check` is a folder for
    `check_trainer` to pass first.
    """
    scope = {
        **names,
        **({"load_from_disk": load} if load else {}),
        "model": tiny.load(model_folder),
        "tokenizer": tiny.tokenizer(),
        "amended": lambda config: functools.partial(config, **ON_THE_CPU, **arguments),
    }
    exec(re.sub(r"^args = (\w+)", r"args = amended(\1)", code, flags=re.MULTILINE), scope)
    trainer, recorder = scope["trainer"], Recorder()
    if check:
        check_trainer(trainer, check)
    trainer.add_callback(recorder)
    trainer.train()
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    return recorder.report
