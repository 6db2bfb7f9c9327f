"""A dataset's figures for the terminal."""

import math
from collections.abc import Iterator, Sequence

from varprep.base import words
from varprep.inspection import tables
from varprep.inspection.tables import Figures

_BAR = 40


def as_text(figures: Figures) -> str:
    return "\n\n".join("\n".join(map(words.printable, part)) for part in _parts(figures)) + "\n"


def _parts(figures: Figures) -> Iterator[list[str]]:
    target = f", target {figures['target']}" if figures["target"] else ""
    yield [f"{tables.title(figures)} (tokenizer {figures['tokenizer']}{target})"]
    yield format_table(tables.overview(figures), "<><")
    if figures["extra_columns"]:
        yield format_table([("column", "holds"), *tables.extra_columns(figures)], "<<")
    if len(figures["splits"]) > 1:
        yield format_table(tables.splits(figures))
    if tables.has_phases(figures):
        yield format_table(tables.phases(figures))
    if figures["groups"]:
        yield format_table(tables.groups(figures))
    if tables.has_sources(figures):
        yield format_table(tables.sources(figures))
    for name, split in figures["splits"].items():
        lines = [(f"{e.sign} {e.label}", f"{e.examples:,}", f"{e.tokens:,}") for e in tables.entries(split["ledger"])]
        text = format_table([(f"ledger of {name}", "examples", "tokens"), *lines])
        if records := tables.records(split["ledger"]):
            text.append(records)
        yield text
    if figures["widths"]:
        yield _histogram(figures)
        for table, assumption in (tables.widths(figures), *tables.alternatives(figures)):
            yield [*format_table(table, ">"), assumption]
    if figures["trainer_settings"]:
        yield ["trainer settings", *(f"  {line}" for line in figures["trainer_settings"])]


def _histogram(figures: Figures) -> list[str]:
    bins = figures["lengths"]["histogram"]
    tallest, so_far = max(each["count"] for each in bins), 0
    table = [("length", "examples", "so far", "")]
    for each in bins:
        so_far += each["count"]
        span = f"{each['min']:,}-{each['max']:,}" if each["max"] > each["min"] else f"{each['min']:,}"
        bar = "#" * math.ceil(_BAR * each["count"] / tallest)
        table.append((span, f"{each['count']:,}", words.percent(so_far, figures["pieces"]), bar))
    return [
        *format_table(table, ">>><"),
        "   ".join(f"{name} {value}" for name, value in tables.percentiles(figures["lengths"])),
    ]


def format_table(table: Sequence[Sequence[str]], sides: str = "<") -> list[str]:
    """`sides` aligns the first columns. The others are aligned on the right."""
    cells = [[words.printable(cell) for cell in row] for row in table]
    sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{size}" for side, size in zip(sides.ljust(len(sizes), ">"), sizes, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in cells]
