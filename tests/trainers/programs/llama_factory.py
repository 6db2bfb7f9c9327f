"""LLaMA-Factory's own entry point, on each job's arguments."""

import importlib.machinery
import importlib.util
import sys
import tempfile

from tests.trainers.programs.jobs import serve
from tests.trainers.recorder import Recorder


def collate_and_score(family, folder, examples):
    """How far a model's loss on the rows, as LLaMA-Factory collates them for sdpa, is from that on the examples."""
    from llamafactory.data import SFTDataCollatorWith4DAttentionMask
    from llamafactory.data.template import TEMPLATES

    from tests.samples import table
    from tests.trainers import families, tiny

    model = families.build(family)
    collator = SFTDataCollatorWith4DAttentionMask(
        tiny.tokenizer(), model, template=TEMPLATES["empty"], block_diag_attn=True, attn_implementation="sdpa"
    )
    batch = collator(table(folder).to_pylist())
    return abs(model(**batch, use_cache=False).loss.item() - tiny.loss_one_by_one(model, examples))


def train(arguments):
    from llamafactory.train.tuner import run_exp

    if "family" in arguments:
        return collate_and_score(**arguments)
    recorder = Recorder()
    with tempfile.TemporaryDirectory() as output:
        run_exp({**arguments, "output_dir": output}, callbacks=[recorder])
    return recorder.report


if __name__ == "__main__":
    # LLaMA-Factory imports torchaudio at once, and calls it only for sound.
    sys.modules["torchaudio"] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("torchaudio", None))
    serve(train)
