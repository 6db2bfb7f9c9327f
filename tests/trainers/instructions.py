"""What a user is told to do: the settings on a dataset's card, the snippets of the docs, the samples."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.samples import card_settings, tiny_tokenizer

ROOT = Path(__file__).parents[2].resolve()
PAGES = [ROOT / "docs/guides/training.md", ROOT / "docs/reference/trainers.md"]
SAMPLES = ROOT / "sample_configs" / "failures"


def settings(folder, written=None):
    """The card's settings, with the folder filled in as `written`, or else as a quoted path."""
    return "\n".join(card_settings(folder)).replace("FOLDER", written or f'"{folder}"')


def snippets(heading):
    """The code blocks under a heading of either page."""
    text = "".join(page.read_text() for page in PAGES)
    section = re.split(r"\n##+ ", re.split(rf"\n##+ {re.escape(heading)}\n", text)[1])[0]
    return re.findall(r"^```\w+\n(.*?)^```$", section, re.DOTALL | re.MULTILINE)


def follow(heading, examples, cwd):
    """Run the commands that a section begins with, beside the example datasets, and give its other blocks."""
    commands, *others = snippets(heading)
    shutil.copytree(examples, cwd, dirs_exist_ok=True)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(["bash", "-eo", "pipefail", "-c", commands], cwd=cwd, env={**os.environ, "PATH": path}, check=True)
    return others


def missing_from(snippet, printed):
    """The settings that a snippet lacks. Comments and line breaks don't count."""

    def squeezed(text):
        return re.sub(r"[\s\\]", "", re.sub(r"#.*", "", text)).replace(",)", ")")

    return [line for line in printed.splitlines() if squeezed(line) not in squeezed(snippet)]


def sample(name, records, output, **scale):
    """The command line that runs a sample with the tiny tokenizer, scaled down."""
    variables = [f"{key}={value}" for key, value in {"TOKENIZER": tiny_tokenizer(), **scale}.items()]
    return shlex.join(["env", *variables, str(SAMPLES / f"{name}.sh"), str(records), str(output)])
