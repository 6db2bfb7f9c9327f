"""The README and the tutorials run from top to bottom. tests/test_docs.py checks what their varprep commands print."""

import shlex
import socket
import sys

import pytest

from tests import manual

# The README trains a real model. This gives it the same architecture and vocabulary, tiny and with random weights.
TINY_MODEL = """
from transformers import AutoConfig, AutoModelForCausalLM

def tiny(name):
    config = AutoConfig.from_pretrained(name, num_hidden_layers=1, hidden_size=18, intermediate_size=18)
    return AutoModelForCausalLM.from_config(config, dtype="float32")

AutoModelForCausalLM.from_pretrained = tiny
"""
TRAINED_THE_RUN = "\nimport varprep\nassert trainer.state.global_step == varprep.open('run').steps"


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/tutorials/{name}.md" for name in ("fine-tuning", "agents", "pretraining"))]
)
def test_a_walkthrough_trains_a_model(page, shell, tmp_path):
    manual.copy_samples(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    prelude = f"set -eo pipefail; export PET_MASTER_PORT={port} GLOO_SOCKET_IFNAME=lo\n"
    blocks = list(manual.blocks(page))
    assert any(block.trains for block in blocks)
    for block in blocks:
        code = block.code
        if block.file:
            (tmp_path / block.file).write_text(code)
            continue
        if block.language == "python":
            program = TINY_MODEL + code + TRAINED_THE_RUN if page == "README.md" else code
            code = f"{sys.executable} -c {shlex.quote(program)}"
        printed = shell(prelude + code).stdout
        if block.trains:
            block.check("".join(printed.splitlines()[-1:]))

            block.check("".join(printed.splitlines()[-1:]))


def test_the_tutorial_on_images_prints_what_it_shows_and_its_model_names_the_colours(shell):
    """Even its varprep commands need transformers, so all its output is checked here."""
    for block in manual.blocks("docs/tutorials/images.md"):
        if block.language == "python":
            block.check(shell(f"{sys.executable} -c {shlex.quote(block.code)}").stdout)
        else:
            block.check(shell("set -eo pipefail; exec 2>&1\n" + block.code).stdout)
