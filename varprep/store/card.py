"""The README of a dataset's folder: what it holds, how it was made and how to train on it."""

import re
import shlex
from typing import Any

from varprep.base import words
from varprep.model.manifest import Manifest, Stage
from varprep.options.declare import flag_name
from varprep.options.job import RENDERED
from varprep.options.stages import STAGES
from varprep.targets import trainer_settings


def command_line(stage: Stage) -> str:
    """A stage as its command, with the options that differ from their defaults."""
    fields = STAGES[stage.name].__dataclass_fields__
    parts = ["varprep", stage.name]
    for name, value in stage.options.items():
        if name not in fields or value == fields[name].default or value in (None, [], {}):
            continue
        values: list[Any] = [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else value
        if value is True:
            parts.append(flag_name(name))
        elif fields[name].metadata["kind"].repeats:
            parts += [word for item in values for word in (flag_name(name), str(item))]
        else:
            parts += [flag_name(name), ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    return shlex.join(parts)


def headline(manifest: Manifest) -> str:
    """What the dataset is, in one sentence."""
    held, shape, run = manifest.example_kind.noun, manifest.rows, manifest.run
    if shape is None:
        return f"Tokenized {held}, not yet in rows."
    widths = words.either(f"{width:,}" for width in shape.buckets or [shape.width])
    rows = (
        f"{'Packed' if shape.packed else 'Padded'} rows of {widths} tokens, of {held}, for the target {shape.target}."
    )
    if run is None:
        return rows
    phases = manifest.phases
    each = f"in {len(phases):,} phases" if len(phases) > 1 else f"of {words.counted(phases[0].step_rows, 'row')}"
    steps = f"{words.counted(run.steps, 'step')} {each}"
    return f"{rows} They are a whole run in training order: {steps}, {words.counted(run.epochs, 'epoch')}."


def tokenizer_line(manifest: Manifest) -> str:
    """The name is a code span on one line, between more backticks than it holds, so that it stays text."""
    name = words.printable(manifest.tokenizer.name)
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    return f"The tokenizer is {fence} {name} {fence}." if "`" in name else f"The tokenizer is `{name}`."


def card(manifest: Manifest) -> str:
    lines = ["# A varprep dataset", "", headline(manifest), tokenizer_line(manifest), ""]
    lines += [f"| split | {'rows' if manifest.rows else 'examples'} | tokens | trained | padding | cut | dropped |"]
    lines += ["|---" + "|--:" * 6 + "|"]
    for name, split in manifest.splits.items():
        lost = split.ledger.cut.tokens, split.ledger.all_dropped.tokens
        counts = split.rows, split.tokens, split.trained_tokens, split.padding, *lost
        lines.append(f"| {name} | {' | '.join(f'{count:,}' for count in counts)} |")
    if manifest.layout != RENDERED:
        lines += ["", "## Opening it", "", *_opening_lines(manifest)]
    if settings := trainer_settings(manifest):
        lines += ["", "## Training on it", "", *(f"    {words.printable(line)}" for line in settings)]
    lines += ["", "## How it was made", ""]
    for source in manifest.sources if len(manifest.sources) > 1 else ():
        lines += [f"    # {words.printable(source.name)}", *_commands(source.stages), ""]
    for phase in manifest.run.joined if manifest.run else ():
        steps = f"steps {phase.first_step:,} to {phase.first_step + phase.steps - 1:,}"
        lines += [f"    # {words.printable(phase.name)}: {steps}", *_commands(phase.stages), ""]
    lines += [*_commands(manifest.stages), "", "`varprep.json` has the inputs, the full ledger and the checksums.", ""]
    return "\n".join(lines)


def _commands(stages: tuple[Stage, ...]) -> list[str]:
    return [f"    {words.printable(command_line(stage))}" for stage in stages]


def _opening_lines(manifest: Manifest) -> list[str]:
    lines = [
        f"Its layout is `{manifest.layout}`: it holds a plan over tokens that are stored once, and `datasets` can't "
        "open it. Read its rows with `varprep.open(FOLDER)`, or write them out:",
        "",
        "    varprep convert FOLDER --layout rendered -o ROWS",
    ]
    if homes := list(map(words.printable, manifest.linked_folders)):
        lines += ["", "It needs the tokens in these folders:", "", *(f"    {home}" for home in homes)]
    return lines
