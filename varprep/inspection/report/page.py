"""Fills the page's template. Markup comes only from the template, which escapes every value."""

from typing import Any

import jinja2
import numpy as np

from varprep.base import words
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.inspection import marks, tables
from varprep.inspection.opened import Opened
from varprep.inspection.report import charts
from varprep.inspection.report.course import course, mixture_edges
from varprep.inspection.report.drawing import HALF_PAGE, WHOLE_PAGE
from varprep.inspection.report.excerpts import excerpts
from varprep.inspection.report.picture import chosen_rows, picture
from varprep.inspection.report.thumbnails import thumbnails
from varprep.inspection.stats import figures_of
from varprep.inspection.survey import survey
from varprep.inspection.tables import Entry
from varprep.model.manifest import TRAIN, Manifest, RowsManifest
from varprep.store.card import command_line
from varprep.targets import row_schema
from varprep.version import __version__

_COLORS = 7
"""The largest sources get a colour each, and all others share one more."""
_LISTED = 24
_GALLERY = 12
_LONGEST_LINE = 300


@frozen
class _Bar:
    """A line of the ledger, drawn from the total before it to the total after it, in percent of the largest."""

    entry: Entry
    left: float
    width: float


def page(opened: Opened, name: str | None) -> str:
    manifest, train = opened.manifest, survey(opened, TRAIN)
    figures, facts = figures_of(opened, train), manifest.splits[TRAIN]
    shape, run = manifest.rows, manifest.run
    largest = np.argsort([-source.tokens for source in manifest.sources], kind="stable")
    colors: Ints = np.minimum(np.argsort(largest), _COLORS)
    lengths, along = train.examples if shape else train.lengths, course(opened, colors)
    # Ids are hashes, so the lowest are a random choice.
    samples, gallery = excerpts(opened, along.first_rows), train.image_ids[:_GALLERY].tolist()
    heading, *sources = tables.sources(figures)
    return _template().render(
        name=name or manifest.sources[0].name + (" and more" if len(sources) > 1 else ""),
        version=__version__,
        figures=figures,
        tables=tables,
        manifest=manifest,
        unit="step" if run else "row" if shape else "example",
        ledgers={split: _bars(tables.entries(each["ledger"])) for split, each in figures["splits"].items()},
        cells={
            "trained": facts.trained_tokens,
            "masked": along.used_cells - facts.trained_tokens,
            "padding": facts.padding,
        },
        sides=len(manifest.example_kind.sides),
        pads=row_schema(manifest).pads,
        percentiles=tables.percentiles(lengths.summary()),
        histogram=charts.histogram(lengths, shape.width if shape else None),
        picture=picture(along.pictured, manifest, colors) if isinstance(manifest, RowsManifest) else None,
        pictured=len(chosen_rows(manifest)),
        fill=charts.fill(along.fill, HALF_PAGE if figures["balance"] else WHOLE_PAGE) if shape else None,
        balance=charts.balance(train.imbalance) if figures["balance"] else None,
        mixture=charts.mixture(along.mixture, mixture_edges(manifest), manifest) if len(sources) > 1 else None,
        source_heading=heading,
        sources=[(colors[index], sources[index]) for index in largest[:_LISTED]],
        samples=samples,
        gallery=gallery,
        thumbnails=thumbnails(opened.store.images, gallery, samples),
        commands=_commands(manifest),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "line": _line,
        "marked": _split_at_marks,
        "counted": words.counted,
        "percent": words.percent,
    }
    environment.filters |= filters
    return environment.get_template("page.html")


def _line(text: str) -> str:
    half = _LONGEST_LINE // 2
    return marks.one_line(text if len(text) <= _LONGEST_LINE else f"{text[:half]}…{text[-half:]}")


def _split_at_marks(text: str) -> list[str]:
    """Split a text into a list that alternates plain text and marks for invisible characters."""
    return marks.MARK.split(marks.visible(text))


def _bars(entries: list[Entry]) -> list[_Bar]:
    spans, held = [], 0
    for entry in entries:
        after = held + {"+": entry.tokens, "-": -entry.tokens, "=": 0}[entry.sign]
        spans.append((0, held) if entry.sign == "=" else (min(held, after), entry.tokens))
        held = after
    scale = 100 / max(left + width for left, width in spans)
    return [_Bar(entry, left * scale, width * scale) for entry, (left, width) in zip(entries, spans, strict=True)]


def _commands(manifest: Manifest) -> list[str]:
    lines = []
    for source in manifest.sources if len(manifest.sources) > 1 else ():
        lines += [f"# {source.name}", *map(command_line, source.stages)]
    if len(lines) > _LISTED:
        lines[_LISTED:] = ["# varprep.json has the stages of every source"]
    if lines:
        lines.append("")
    return [*lines, *map(command_line, manifest.stages[-_LISTED:])]
