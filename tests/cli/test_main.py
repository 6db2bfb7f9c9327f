import fcntl
import inspect
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from pathlib import Path

import click
import pytest

import varprep
from tests.samples import texts, tiny_tokenizer, write_jsonl
from varprep.cli.main import all_commands
from varprep.cli.reference import reference
from varprep.options.stages import STAGES


def on_a_terminal(arguments, folder, stream):
    """What the command writes to a terminal that is its `stream`."""
    ours, theirs = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": theirs, stream: theirs}
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([sys.executable, "-m", "varprep", *arguments], cwd=folder, **streams)
    return os.read(ours, 1 << 16).decode()


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "varprep", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"pyarrow", "datasets", "tokenizers", "numpy"}


def test_the_text_pipeline_imports_no_library_that_it_does_not_use(tmp_path):
    script = (
        "import sys, varprep\n"
        f"examples = varprep.tokenize(sys.argv[1], tokenizer={tiny_tokenizer()!r}, output=sys.argv[1] + '.examples')\n"
        "varprep.repeat_epochs(varprep.pack(examples, seq_len=4096), epochs=2, output=sys.argv[1] + '.out')\n"
        "print(*sys.modules)"
    )
    imported = subprocess.check_output(
        [sys.executable, "-c", script, write_jsonl(tmp_path / "a.jsonl", texts(9))], text=True
    )
    assert not set(imported.split()) & {
        "pandas",
        "datasets",
        "huggingface_hub",
        "jinja2",
        "fsspec",
        "torch",
        "transformers",
    }


@pytest.mark.parametrize("name", list(all_commands()))
def test_every_command_has_an_example_and_a_function(name):
    command = all_commands()[name]
    assert f"varprep {name}" in command.get_help(click.Context(command)).partition("Example:")[2]
    assert name == "completion" or inspect.getdoc(getattr(varprep, name.replace("-", "_")))


def test_the_help_lists_every_command_once_under_a_heading(shell):
    listed = shell("varprep --help").stdout.partition("Make and choose examples:")[2].partition("Example:")[0]
    assert sorted(re.findall(r"^  ([a-z-]+)  ", listed, re.MULTILINE)) == sorted(all_commands())
    assert listed.index("  mix") < listed.index("Make rows") < listed.index("  pack") < listed.index("Inspect")


def test_a_commands_own_options_stand_apart_from_the_shared_ones(shell):
    own, _, shared = shell("varprep pack --help").stdout.partition("Output and resources")
    assert "--strategy" in own and "--workers" not in own and "--workers" in shared


def test_every_stage_is_a_command():
    assert STAGES.keys() <= all_commands().keys()


def test_the_command_reference_is_current():
    assert (Path(__file__).parents[2] / "docs/commands.md").read_text() == reference(), "run `make docs`"


def test_version(shell):
    assert shell("varprep --version").stdout == f"varprep {varprep.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("tokenize missing.jsonl --tokenizer TINY", 1, ["missing.jsonl"]),
        ("tokenize in.jsonl --tokenizer TINY --text-column body", 1, ["body", "text"]),
        ("tokenize broken.jsonl --tokenizer TINY", 1, ["broken.jsonl line 2", "JSON"]),
        ("tokenize in.jsonl --tokenizer no/such/folder", 1, ["no/such/folder"]),
        ("tokenize in.jsonl", 2, ["--tokenizer is required"]),
        ("tokenize in.jsonl --tokenizer TINY --validation-input *.jsonl", 2, ["in.jsonl follows", "trained on"]),
        ("pack in.jsonl --seq-len 8", 1, ["varprep tokenize"]),
        ("pack nowhere --seq-len 8", 1, ["nowhere: no such dataset"]),
        ("pack --seq-len many", 2, ["--seq-len takes a whole number"]),
        ("pack --seqlen 8", 2, ["--seq-len"]),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(shell, tmp_path, arguments, status, words):
    write_jsonl(tmp_path / "in.jsonl", texts(3))
    (tmp_path / "broken.jsonl").write_text('{"text": "w1"}\n{"text": \n{"text": "w2"}\n')
    done = shell(f"varprep {arguments.replace('TINY', tiny_tokenizer())} -o out", status=status)
    [line] = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert all(word in line for word in words), line
    assert sorted(os.listdir(tmp_path)) == ["broken.jsonl", "in.jsonl"]


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("diff a a", 0),
        ("diff a b", 1),
        ("diff a nowhere", 2),
        ("diff a", 2),
        ("verify a", 0),
        ("verify a --max-dropped many", 2),
        ("verify a --seq-len 8", 1),
        ("verify a --min-fill 0.5", 2),
        ("verify nowhere", 2),
        ("verify a --source", 2),
        ("verify a --source --seq-len 8", 1),
    ],
)
def test_a_check_tells_its_answer_from_not_running_and_prints_json_either_way(shell, tmp_path, command, status):
    for name, count in (("a", 3), ("b", 4)):
        varprep.tokenize(texts(count), tokenizer=tiny_tokenizer(), output=tmp_path / name)
    result = json.loads(shell(f"varprep {command} --json", status=status).stdout)
    assert ("error" in result) == (status == 2)
    assert result.get("ok", result.get("same", False)) == (status == 0)


def test_a_bug_is_no_difference(tmp_path):
    script = "import varprep; varprep.diff = lambda *a: 1 / 0; import varprep.__main__"
    done = subprocess.run([sys.executable, "-c", script, "diff", "a", "b", "--json"], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" in done.stderr
    assert "ZeroDivisionError" in json.loads(done.stdout)["error"]


def test_a_tilde_is_the_home_folder_in_outputs_too(shell, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", texts(3))
    tokenize = f"varprep tokenize in.jsonl --tokenizer {tiny_tokenizer()} --output=~/a"
    shell(f"export HOME=$PWD/home; {tokenize} && varprep stats '~/a'")
    assert sorted(os.listdir(tmp_path)) == ["home", "in.jsonl"]


def test_records_come_from_standard_input_and_data_never_drives_the_terminal(shell, gpt2):
    done = shell(f"varprep tokenize - --tokenizer {gpt2} -o out", stdin=b'{"text": "a\\u001b[2Jb"}')
    assert r"first example: a\x1b[2Jb<|endoftext|>" in done.stderr


def test_a_terminal_gets_progress_bars_and_no_binary_stream(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", texts(3))
    tokenize = ["tokenize", "in.jsonl", "--tokenizer", tiny_tokenizer()]
    assert "Pass -o OUT" in on_a_terminal(tokenize, tmp_path, "stdout")
    assert "tokenizing: " in on_a_terminal([*tokenize, "-o", "out"], tmp_path, "stderr")
    assert "no input" in on_a_terminal(["sort", "-o", "sorted"], tmp_path, "stdin")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("varprep rep", {"repeat-epochs", "report"}),
        ("varprep pack --st", {"--strategy"}),
        ("varprep pack --strategy o", {"ordered"}),
    ],
)
def test_bash_completes_commands_flags_and_choices(shell, line, offered):
    script = f"""eval "$(varprep completion bash)"; COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}
        _varprep_completion varprep; echo "${{COMPREPLY[@]}}" """
    assert set(shell(script).stdout.split()) == offered
