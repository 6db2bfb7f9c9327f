"""A recipe's phases: each is a blend, its rows and a run, planned after those before it."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from varprep.base.arrays import total
from varprep.data.contents import Contents
from varprep.options.stages import JoinOptions, MixOptions, PackOptions
from varprep.options.steps import StepRange
from varprep.recipes.blends import Length, blend_through, through
from varprep.recipes.messages import naming
from varprep.recipes.recipe import PhasePlan
from varprep.runtime.resources import Resources
from varprep.stages import driver


def build_phases(phases: Sequence[PhasePlan], inputs: Sequence[Contents], resources: Resources) -> Contents:
    runs: list[Contents] = []
    for phase in phases:
        after = [StepRange(runs[-1].location or "", held=runs[-1], may_be_unrelated=True)] if runs else phase.mix.after
        with naming(f"phase {phase.name}"):
            parts = [_part(inputs[index], phase, resources) for index in phase.inputs]
            run = _run(phase, parts, dataclasses.replace(phase.mix, after=after), resources)
        lines = [
            (level, f"phase {phase.name}: {line}" if level > logging.INFO else f"  {line}")
            for level, line in run.remarks
        ]
        runs.append(run.replace(location=phase.name, remarks=((logging.INFO, f"phase {phase.name}:"), *lines)))
    whole = driver.apply(runs, JoinOptions(), resources) if len(runs) > 1 else runs[0].replace(location=None)
    return whole.replace(remarks=(*(remark for each in inputs for remark in each.remarks), *whole.remarks))


def _part(contents: Contents, phase: PhasePlan, resources: Resources) -> Contents:
    """An input as this phase takes it. What a filter leaves of it is a source of its own."""
    if any(stage.NAME == "filter" for stage in phase.stages):
        sources = [dataclasses.replace(s, name=f"{s.name} ({phase.name})") for s in contents.manifest.sources]
        contents = contents.declaring(sources=tuple(sources))
    return through(contents.replace(remarks=()), phase.stages, resources)


def _run(phase: PhasePlan, parts: Sequence[Contents], mix: MixOptions, resources: Resources) -> Contents:
    """The blend is as long as the phase, since a shuffled part of a longer one would not be the least-trained."""
    run, length = phase.run, None
    sizes = [total(part.train.pieces.length) for part in parts]
    if not mix.weights and (run.epochs is None or (mix.after and run.epochs != 1)):
        mix = dataclasses.replace(mix, weights=sizes, by="tokens")
    if run.epochs is None:
        step_rows, steps = run.batch_size * run.world_size * run.grad_accum, int(run.steps or 0)
        row_tokens = phase.rows.seq_len
        if not isinstance(phase.rows, PackOptions):
            row_tokens = min(row_tokens, math.ceil(sum(sizes) / sum(len(part.train) for part in parts)))
        mix = dataclasses.replace(mix, tokens=int(run.tokens or 0) or steps * step_rows * row_tokens)
        length = Length(step_rows, steps or None, int(run.tokens or 0) or None)
    elif mix.after and run.epochs != 1:
        rest, whole = (
            total(
                driver.apply(
                    parts, dataclasses.replace(mix, after=after, max_passes=None), resources
                ).train.pieces.length
            )
            for after in (mix.after, ())
        )
        mix = dataclasses.replace(mix, tokens=math.ceil(rest * min(run.epochs, 1) + whole * max(run.epochs - 1, 0)))
        run = dataclasses.replace(run, epochs=1)
    rows = blend_through(parts, mix, [phase.rows], resources, length)
    if length:
        # With a remainder given, a few spare rows are left for later and don't spread the others.
        steps = length.steps or len(rows.train) // length.step_rows
        run = dataclasses.replace(run, steps=steps, tokens=None, remainder=run.remainder or "repeat")
    return driver.apply([rows], run, resources)
