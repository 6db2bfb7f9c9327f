"""A dataset's figures in words, as the terminal and the report both give them."""

from typing import Any

from varprep.base import words
from varprep.base.frozen import frozen
from varprep.model.kinds import kind_named
from varprep.model.ledger import ON_REQUEST

Figures = dict[str, Any]
Table = list[list[str]]
"""A heading and rows. The first column names the row, and the others are numbers."""

_NOTABLE_SAVING = 0.02


@frozen
class Entry:
    """A line of a ledger. `sign` is + or - for a change, and = for the sum of all changes so far."""

    sign: str
    label: str
    examples: int
    tokens: int
    trained: int = 0
    lost: bool = False


def title(figures: Figures) -> str:
    kind, count = kind_named(figures["kind"]).noun, len(figures["sources"])
    if count > 1:  # a mix of text and chats is stored as supervised
        kind = f"{kind.removeprefix('supervised ')} from {count:,} sources"
    if figures["rows"] is None:
        return f"tokenized {kind}"
    rows = f"{'packed' if figures['strategy'] else 'padded'} rows of {kind}"
    return f"a run of {rows}" if figures["steps"] else rows


def overview(figures: Figures) -> list[tuple[str, str, str]]:
    """The main figures of `train`: a name, a number and a remark."""
    lines = []
    if figures["steps"]:
        layout = "batch size {batch_size} x world size {world_size} x accumulation {grad_accum}".format(**figures)
        lines += [
            (
                "steps",
                f"{figures['steps']:,}",
                f"in {len(figures['phases']):,} phases" if has_phases(figures) else layout,
            ),
            (
                "epochs",
                words.decimal(figures["epochs"]),
                "in a fixed order" if figures["order"] == "keep" else "shuffled",
            ),
        ]
    if history := figures["history"]:
        names = ", ".join(dict.fromkeys(steps["name"] for steps in history))
        lines += [("earlier steps", f"{sum(steps['stop'] - steps['start'] for steps in history):,}", f"of {names}")]
    pieces = (
        "" if figures["pieces"] == figures["examples"] else f"stored as {words.counted(figures['pieces'], 'piece')}"
    )
    lines += [("examples", f"{figures['examples']:,}", pieces)]
    if figures["rows"]:
        lines += [("rows", f"{figures['rows']:,}", _row_remark(figures))]
    trained = words.percent(figures["trained_tokens"], figures["tokens"])
    lines += [
        ("tokens", f"{figures['tokens']:,}", ""),
        ("trained tokens", f"{figures['trained_tokens']:,}", f"{trained} of the tokens"),
    ]
    if figures["shared_tokens"] is not None:
        lines += [("shared tokens", f"{figures['shared_tokens']:,}", "are not held again, since rows share prefixes")]
    if figures["images"] is not None:
        share = words.percent(figures["image_tokens"], figures["tokens"])
        remark = f"{figures['distinct_images']:,} distinct; {figures['image_tokens']:,} tokens, {share} of all"
        lines += [("images", f"{figures['images']:,}", remark)]
    if figures["rows"]:
        lines += [("fill", _fill(figures), f"{words.counted(figures['padding'], 'token')} of padding")]
    if balance := figures["balance"]:
        remark = f"the slowest rank's attention cost over the mean; {balance['worst']:.2f} in the worst step"
        lines += [("balance", f"{balance['mean']:.2f}", remark)]
    return lines


def extra_columns(figures: Figures) -> list[tuple[str, str]]:
    """The name of each column that comes with the ids and labels, and what it holds."""
    per_example = " over its example's trained tokens" if figures["loss_weights"] == "example" else ""
    holds = {
        "loss_weights": f"each token's weight{per_example}",
        "token_weights": "each token's weight",
        "source_ids": "each token's source, counted from 0 in the order of the sources",
    }
    return [
        (column["name"], holds.get(column["name"], f"{column['size'] or 1:,} x {column['dtype']} for each token"))
        for column in figures["extra_columns"]
    ]


def _row_remark(figures: Figures) -> str:
    if figures["buckets"]:
        return ", ".join(
            f"{words.counted(each['steps'], 'step')} {each['width']:,} wide" for each in figures["buckets"]
        )
    remark, above = f"{figures['seq_len']:,} wide", figures["rows_above_bound"]
    remark += f", aligned to {figures['align']:,}" if figures["align"] > 1 else ""
    if above is None or above < 0:
        return remark
    if not above:
        return f"{remark}; no packing has fewer rows"
    unit = "rows an epoch" if figures["steps"] else "rows"
    return f"{remark}; no packing has fewer than {figures['lower_bound']:,} {unit}"


def _fill(figures: Figures) -> str:
    return "" if figures["fill"] is None else words.percent(figures["fill"], 1)


def splits(figures: Figures) -> Table:
    keys = [key for key in ("examples", "rows", "tokens", "trained_tokens", "padding") if figures[key] is not None]
    table = [["split", *(key.replace("_", " ") for key in keys), "fill" if figures["rows"] else ""]]
    return table + [[name, *(f"{s[key]:,}" for key in keys), _fill(s)] for name, s in figures["splits"].items()]


def has_phases(figures: Figures) -> bool:
    return len(figures["phases"] or ()) > 1


def phases(figures: Figures) -> Table:
    return [["phase", "first step", "steps", "width", "batch x ranks x accumulation", "tokens"]] + [
        [
            phase["name"],
            *(f"{phase[key]:,}" for key in ("first_step", "steps", "seq_len")),
            "{batch_size} x {world_size} x {grad_accum}".format(**phase),
            f"{phase['tokens']:,}",
        ]
        for phase in figures["phases"]
    ]


def has_sources(figures: Figures) -> bool:
    """Whether their table says more than the overview."""
    return bool(len(figures["sources"]) > 1 or figures["history"] or has_phases(figures))


def sources(figures: Figures) -> Table:
    return [
        ["source", "tokens", "share", "trained tokens", "epochs", "never seen", "once", "twice", "more", "lost"]
    ] + [
        [
            source["name"],
            f"{source['tokens']:,}",
            words.percent(source["tokens"], figures["tokens"]),
            f"{source['trained_tokens']:,}",
            words.decimal(source["epochs"]),
            *(words.percent(share, 1) for share in source["seen"].values()),
            words.percent(source["lost"], 1),
        ]
        for source in figures["sources"]
    ]


def groups(figures: Figures) -> Table:
    return [["group", "sources", "tokens", "share", "trained tokens"]] + [
        [
            group["name"],
            f"{len(group['sources']):,}",
            f"{group['tokens']:,}",
            words.percent(group["tokens"], figures["tokens"]),
            f"{group['trained_tokens']:,}",
        ]
        for group in figures["groups"]
    ]


def entries(ledger: Figures) -> list[Entry]:
    """What happened to a split, such that both columns add up."""
    split, cut = (words.counted(ledger[key]["examples"], "example") for key in ("split", "cut"))
    changes = [
        Entry("+", "read", **ledger["read"]),
        Entry("+", "read for another source too", **ledger["listed_again"]),
        Entry("+", "received from train", **ledger["received"]),
        Entry("-", "held out for validation", **ledger["held_out"]),
        Entry("+", "copied in the blend", **ledger["copied"]),
        Entry("-", "left out of the blend", **ledger["unused"]),
        Entry("+", f"splitting {split}", ledger["extra_pieces"], ledger["context"]["tokens"]),
        Entry("-", f"cut from {cut}", 0, ledger["cut"]["tokens"], lost=True),
        *(
            Entry("-", f"{'removed' if why in ON_REQUEST else 'dropped'}: {why}", **count, lost=why not in ON_REQUEST)
            for why, count in ledger["dropped"].items()
        ),
        Entry("=", "kept", **ledger["kept"]),
    ]
    if ledger["stored"] != ledger["kept"]:
        changes += [
            Entry("+", "repeated in later passes", **ledger["repeated"]),
            Entry("-", "not reached by the run", **ledger["unscheduled"]),
            Entry("=", "stored", **ledger["stored"]),
        ]
    return [entry for entry in changes if entry.examples or entry.tokens]


def records(ledger: Figures) -> str:
    """The records that a split was read from. It is empty for one that `split` made."""
    skipped = [f"{count:,} ({reason})" for reason, count in ledger["skipped"].items()]
    line = f"{words.counted(ledger['records'], 'record')} read, {', '.join(skipped) or 'none'} skipped"
    return line if ledger["records"] else ""


def percentiles(lengths: Figures) -> list[tuple[str, str]]:
    names = {"p50": "median", "p90": "90%", "p95": "95%", "p99": "99%"}
    numbers = {key: value for key, value in lengths.items() if key != "histogram"}
    return [(names.get(key, key), f"{round(value):,}") for key, value in numbers.items()]


def _has_sides(figures: Figures) -> bool:
    """Then `pad`, `pack` and `pack --share-prefixes` each need other room for an example, and so cut it otherwise."""
    return len(kind_named(figures["kind"]).sides) > 1


def widths(figures: Figures) -> tuple[Table, str]:
    """The outcome of each width, and what it assumes."""
    ways = ["padded", "packed"] if figures["widths"][0]["packed"] else ["padded"]
    table = [["width", "too long", "tokens beyond", "tokens cut", "dropped", "trained kept"]]
    table[0] += [heading for way in ways for heading in (f"{way} rows", "fill")]
    if cuts_differ := _has_sides(figures):
        table[0].append("trained kept by pack")
    for each in figures["widths"]:
        table.append(
            [
                f"{each['width']:,}",
                words.percent(each["beyond"]["examples"], figures["pieces"]),
                f"{each['beyond']['tokens']:,}",
                f"{each['cut']['tokens']:,}",
                f"{each['dropped']['examples']:,}",
                words.percent(each["trained_share"], 1),
                *(cell for way in ways for cell in (f"{each[way]['rows']:,}", _fill(each[way]))),
            ]
        )
        if cuts_differ:
            table[-1].append(words.percent(each["packed_trained_share"], 1))
    return table, kind_named(figures["kind"]).describe_default_overflow(has_images=figures["images"] is not None)


def windows(figures: Figures) -> tuple[Table, str] | None:
    """The outcome of each width with `--overflow window`, if that could leave any turn out."""
    if not figures["widths"][0]["windows"]:
        return None
    table = [["width", "trained kept", "answers lost", "tokens repeated", "padded rows", "fill", "packed rows", "fill"]]
    for each in figures["widths"]:
        own = each["windows"]
        table.append(
            [
                f"{each['width']:,}",
                words.percent(own["trained_share"], 1),
                f"{own['lost_answers']:,}",
                f"{own['context_tokens']:,}",
                *(cell for way in ("padded", "packed") for cell in (f"{own[way]['rows']:,}", _fill(own[way]))),
            ]
        )
    return table, "With --overflow window, a longer chat becomes several, each with its start and its recent turns."


def sharing_table(figures: Figures) -> tuple[Table, str] | None:
    """The outcome of each width with `--share-prefixes`, if that saves anything worth having."""
    every = figures["widths"]
    if not any(each["shared"] and each["shared"]["saved_share"] >= _NOTABLE_SAVING for each in every):
        return None
    table = [["width", "tokens saved", "packed rows", "fill"]]
    if cuts_differ := _has_sides(figures):
        table[0].append("trained kept")
    if every[0]["windows"]:
        table[0] += ["with windows: saved", "packed rows", "fill"]
    for each in every:
        line = [f"{each['width']:,}"]
        for own in (each["shared"], each["windows"]["shared"]) if each["windows"] else (each["shared"],):
            line += [words.percent(own["saved_share"], 1), f"{own['rows']:,}", _fill(own)]
        if cuts_differ:
            line.append(words.percent(each["shared"]["trained_share"], 1))
        table.append(line)
    note = "With `pack --share-prefixes`, a row stores a prefix that its examples share only once."
    return table, note if every[0]["shared"]["exact"] else f"{note} This is estimated from a sample."


def alternatives(figures: Figures) -> list[tuple[Table, str]]:
    """The tables that follow that of `widths`."""
    return [table for table in (windows(figures), sharing_table(figures)) if table]
