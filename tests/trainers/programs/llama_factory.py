"""LLaMA-Factory's own entry point, on each job's arguments."""

import importlib.machinery
import importlib.util
import sys
import tempfile

from tests.trainers.programs.jobs import serve
from tests.trainers.recorder import Recorder


def train(arguments):
    from llamafactory.train.tuner import run_exp

    recorder = Recorder()
    with tempfile.TemporaryDirectory() as output:
        run_exp({**arguments, "output_dir": output}, callbacks=[recorder])
    return recorder.report


if __name__ == "__main__":
    # LLaMA-Factory imports torchaudio at once, and calls it only for sound.
    sys.modules["torchaudio"] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("torchaudio", None))
    serve(train)
