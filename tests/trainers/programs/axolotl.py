"""Axolotl's own entry point, on each job's config."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import yaml

from tests.trainers.programs.jobs import serve


def train(config):
    # Imported here, because Axolotl spawns helpers that each import this module again.
    from axolotl.cli.train import do_cli
    from transformers import trainer

    from tests.trainers.recorder import Recorder

    recorder = Recorder()
    with tempfile.TemporaryDirectory() as home:
        path = Path(home, "config.yaml")
        path.write_text(yaml.safe_dump({**config, "output_dir": f"{home}/out", "dataset_prepared_path": f"{home}/in"}))
        with mock.patch.object(trainer, "DEFAULT_CALLBACKS", [*trainer.DEFAULT_CALLBACKS, recorder]):
            do_cli(str(path))
    return recorder.report


if __name__ == "__main__":
    # Triton kernels for reinforcement learning, which Axolotl imports whatever it trains.
    sys.modules["axolotl.monkeypatch.trainer.utils"] = mock.NonCallableMock()
    serve(train)
