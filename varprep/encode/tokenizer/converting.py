"""Has transformers make a tokenizer.json from an older format, such as SentencePiece's or vocab.json with merges.txt.

It runs in a process of its own: transformers imports torch, whose threads and memory every forked worker would inherit.
That process sees only a copy of the tokenizer's data files, so it can't run any of the model's code.
"""

import functools
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from varprep.encode.tokenizer.finding import GENERATION, MODEL, SETTINGS, TOKENIZER, Files, read_folder, read_settings
from varprep.errors import VarprepError

_SAVED = "converted-tokenizer"
_BUILT_IN_TOKENS = 2
"""A class that doesn't find its vocabulary file raises no error. It has its special tokens and at most so many more."""


def convert_tokenizer(files: Files, name: str, revision: str | None) -> Files:
    """The files that transformers saves for a tokenizer that has no tokenizer.json, with the model's configs."""
    missing = f"{name}: found no {TOKENIZER}"
    own_classes = read_settings(files, SETTINGS, name).get("auto_map") or ()
    if isinstance(own_classes, list) or "AutoTokenizer" in own_classes:
        raise VarprepError(
            f"{missing}, and its tokenizer is the model's own code, which varprep never runs. If you trust that code, "
            f"{_instructions(name, revision, trust_remote_code=True)} Not all such code can save a {TOKENIZER}."
        )
    if not read_settings(files, SETTINGS, name) and not read_settings(files, MODEL, name):
        raise VarprepError(
            f"{missing}, nor a {SETTINGS} or {MODEL} that says how to read its vocabulary. Copy the model's there."
        )
    if importlib.util.find_spec("transformers") is None:
        raise VarprepError(f"{missing}, only an older format. To convert it, {_instructions(name, revision)}")
    try:
        return _convert(tuple(files.items()))
    except ValueError as error:
        raise VarprepError(
            f"{missing}, and transformers couldn't make one: {str(error).rstrip('.')}. Check that the model's "
            f"{MODEL} and all its tokenizer's files are there. Or {_instructions(name, revision)}"
        ) from None


@functools.lru_cache(maxsize=4)
def _convert(given: tuple[tuple[str, bytes], ...]) -> Files:
    """Raises `ValueError` with the cause."""
    with tempfile.TemporaryDirectory() as folder:
        for file, data in given:
            path = Path(folder, "given", file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        done = subprocess.run(
            [sys.executable, "-c", _program("given", trust_remote_code=False)],
            cwd=folder,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        saved = read_folder(Path(folder, _SAVED))
    if done.returncode:
        raise ValueError(_last_error(done.stderr.decode(errors="replace")) or f"it ended with status {done.returncode}")
    if TOKENIZER not in saved:
        raise ValueError("its class exists only in Python")
    definition = json.loads(saved[TOKENIZER])
    if len(definition["model"]["vocab"]) - len(definition["added_tokens"]) <= _BUILT_IN_TOKENS:
        raise ValueError("it found no vocabulary for the tokenizer's class")
    return {file: data for file, data in given if file in (MODEL, GENERATION)} | saved


def _program(name: str, **arguments: object) -> str:
    """Python that saves the tokenizer of a model or a folder. It has no single quotes, so it reads well in a shell."""
    written = [
        json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value for value in arguments.values()
    ]
    listed = "".join(f", {key}={value}" for key, value in zip(arguments, written, strict=True))
    call = f"AutoTokenizer.from_pretrained({json.dumps(name, ensure_ascii=False)}{listed})"
    return f'from transformers import AutoTokenizer; {call}.save_pretrained("{_SAVED}")'


def _instructions(name: str, revision: str | None, **arguments: object) -> str:
    if revision:
        arguments["revision"] = revision
    program = shlex.quote(_program(os.path.expanduser(name), **arguments))
    return (
        "run `pip install transformers sentencepiece protobuf tiktoken` in another environment, and there "
        f"`python -c {program}`. Then pass --tokenizer {_SAVED}."
    )


def _last_error(traceback: str) -> str:
    """The exception at the end of a traceback, whose message may have several lines."""
    last_frame = traceback.rpartition('\n  File "')[2].splitlines()[1:]
    return " ".join(" ".join(line for line in last_frame if not line.startswith("  ")).split())[:300]
