"""Rows and examples for the terminal. Colour adds to the labels and says nothing that they don't."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from varprep.base import words
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.inspection import brief, marks, terminal
from varprep.inspection.opened import open_for_inspection
from varprep.inspection.shown_rows import ShownRow, Stretch, shown_rows
from varprep.model.manifest import Manifest
from varprep.options.function import public
from varprep.options.show import ShowOptions
from varprep.pipeline.dataset import DatasetLike

_FEW = 3
_NARROWEST = 20
_STYLES = {
    "heading": "1",
    "origin": "36",
    "trained": "32",
    "masked": "2",
    "image": "34",
    "shared": "34",
    "padding": "33",
    "mark": "35",
}


def _show(dataset: DatasetLike, options: ShowOptions) -> str:
    return "".join(paragraphs(dataset, options, None))


show = public("show", ShowOptions, _show)


def paragraphs(dataset: DatasetLike, options: ShowOptions, columns: int | None) -> Iterator[str]:
    """The text, a row at a time. With `columns`, long lines are wrapped."""
    style = _Style(terminal.wants_color(options.color), columns)
    with open_for_inspection(dataset) as opened:
        manifest, rows = opened.manifest, _rows_to_show(opened.manifest, options)
        if options.json:
            yield json.dumps(brief.list_pieces(opened, options.split, rows, options.step), indent=2) + "\n"
            return
        if options.step is not None:
            yield style.heading(brief.step_facts(manifest, options.step)) + "\n\n"
        if options.brief:
            yield brief.as_text(brief.list_pieces(opened, options.split, rows, options.step))
        for sample in () if options.brief else shown_rows(opened, options.split, rows):
            yield "\n".join([*style.lines(sample), "", ""])
    available = words.counted(manifest.splits[options.split].rows, _unit(manifest))
    yield f"shown: {len(rows):,} of {available} in {options.split}\n"


def _unit(manifest: Manifest) -> str:
    return "row" if manifest.rows else "example"


def _rows_to_show(manifest: Manifest, options: ShowOptions) -> Ints:
    if options.split not in manifest.splits:
        raise UsageError(f"this dataset has no {options.split} split. Make one with `varprep split`.")
    count, run = manifest.splits[options.split].rows, manifest.run
    spans: Any = options.rows or [range(min(options.limit or _FEW, count))]
    if options.step is not None:
        if run is None:
            raise UsageError("--step takes the output of `repeat-epochs`. Choose from this dataset with --rows.")
        if options.step >= run.steps:
            raise UsageError(f"there is no step {options.step}. This run has steps 0 to {run.steps - 1}.")
        phase = manifest.phase_of_step(options.step)
        spans = [range(phase.row_of(options.step), phase.row_of(options.step + 1))]
    if (last := max(span[-1] for span in spans)) >= count:
        unit = _unit(manifest)
        raise UsageError(f"there is no {unit} {last}. {options.split} has {unit}s 0 to {count - 1}.")
    return np.unique(np.concatenate([span[: options.limit] for span in spans]))[: options.limit]


@frozen
class _Style:
    color: bool
    columns: int | None

    def heading(self, facts: list[str]) -> str:
        return self._facts("heading", facts)

    def lines(self, sample: ShownRow) -> Iterator[str]:
        yield self.heading(sample.facts)
        yield from (f"  {line}" for line in sample.tree)
        digits = len(f"{max(stretch.tokens for sequence in sample.sequences for stretch in sequence.stretches):,}")
        for sequence in sample.sequences:
            if sequence.facts:
                yield "  " + self._facts("origin", sequence.facts)
            for stretch in sequence.stretches:
                yield from self._stretch(stretch, max(digits, 5))

    def _facts(self, style: str, facts: list[str]) -> str:
        return self._painted(style, " · ".join(map(marks.one_line, facts)))

    def _stretch(self, stretch: Stretch, digits: int) -> Iterator[str]:
        """Every line has its label, so no text can pass for a line of another kind."""
        label = f"    {stretch.role:7} {{:>{digits}}} {marks.GUTTER}"
        lines = marks.visible(stretch.text).removesuffix("\n").split("\n")
        if self.columns:
            room = max(self.columns - len(label.format("")), _NARROWEST)
            lines = [part for line in lines for part in terminal.wrap_line(line, room)]
        for index, line in enumerate(lines):
            parts = marks.MARK.split(label.format("" if index else f"{stretch.tokens:,}") + line)
            yield "".join(
                self._painted("mark" if place % 2 else stretch.role, part) for place, part in enumerate(parts)
            )

    def _painted(self, style: str, text: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.color and text else text
