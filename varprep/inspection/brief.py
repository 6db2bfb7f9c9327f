"""`show --brief` and `--json`: where each piece of some rows came from, and how much each source gave."""

from collections.abc import Iterator

import numpy as np

from varprep.base import words
from varprep.base.arrays import Ints, starts_of
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.inspection import marks
from varprep.inspection.opened import Opened
from varprep.inspection.shown_rows import image_name, resumes_at
from varprep.inspection.stats_text import format_table
from varprep.inspection.tables import Figures
from varprep.model.manifest import TRAIN, Manifest

_OPENING_TOKENS, _OPENING_CHARACTERS = 24, 48


def step_facts(manifest: Manifest, step: int) -> list[str]:
    phase = manifest.phase_of_step(step)
    named = [f"phase {phase.name}"] if phase.name else []
    both = f"step {step}, which a trainer that counts from 1 logs as step {step + 1}"
    return [both, *named, words.counted(phase.step_rows, "row")]


def list_pieces(opened: Opened, split: str, rows: Ints, step: int | None) -> Figures:
    """The pieces of the chosen rows, as JSON values. docs/guides/checking.md describes each key."""
    manifest, pieces = opened.manifest, list(_pieces(opened, split, rows))
    sources: dict[int, Figures] = {}
    for number, piece in pieces:
        totals = sources.setdefault(number, {"name": piece["source"], "pieces": 0, "tokens": 0, "trained_tokens": 0})
        totals["pieces"] += 1
        totals["tokens"] += piece["tokens"]
        totals["trained_tokens"] += piece["trained_tokens"]
    return {
        "step": step,
        "logged_step": None if step is None else step + 1,
        "phase": None if step is None else manifest.phase_of_step(step).name or None,
        "pieces": [piece for _, piece in pieces],
        "sources": [sources[number] for number in sorted(sources)],
    }


def _pieces(opened: Opened, split: str, rows: Ints) -> Iterator[tuple[int, Figures]]:
    manifest = opened.manifest
    tokenizer = Tokenizer.from_files(opened.store.tokenizer_files(), manifest.tokenizer.name)
    for numbers, batch in opened.store.tokens(split, rows):
        pieces, firsts, starts = batch.pieces, starts_of(batch.counts), starts_of(batch.pieces.length)
        for place, row in enumerate(numbers.tolist()):
            seat = manifest.phase_of_row(row).place_of(row) if manifest.run and split == TRAIN else (None, None, None)
            for index in range(firsts[place], firsts[place] + batch.counts[place]):
                source, file = int(pieces.source[index]), manifest.inputs[pieces.file[index]]
                opening = batch.ids[starts[index] :][: min(pieces.length[index], _OPENING_TOKENS)]
                images = pieces[index : index + 1].listed_segments().image
                yield (
                    source,
                    {
                        "row": row,
                        **dict(zip(("step", "micro_batch", "rank"), seat, strict=True)),
                        "source": manifest.sources[source].name,
                        "file": file.name,
                        "line": int(pieces.line[index]),
                        "offset": resumes_at(pieces[index : index + 1]),
                        "tokens": int(pieces.length[index]),
                        "trained_tokens": int(pieces.trained[index]),
                        "example_tokens": int(pieces.full_length[index]),
                        "images": [image_name(opened.store.images, image) for image in images[images != 0].tolist()],
                        "begins": tokenizer.decode(np.asarray(opening).tolist()),
                    },
                )


def as_text(listed: Figures) -> str:
    where = ["row", "rank"] if any(piece["rank"] for piece in listed["pieces"]) else ["row"]
    pieces = [[*where, "source", "file", "line", "from token", "tokens", "trained", "begins"]]
    if has_images := any(piece["images"] for piece in listed["pieces"]):
        pieces[0].append("images")
    for piece in listed["pieces"]:
        counts = (f"{piece[key]:,}" for key in ("offset", "tokens", "trained_tokens"))
        place = [str(piece[key]) for key in (*where, "source", "file", "line")]
        images = [marks.one_line(" ".join(piece["images"]))] if has_images else []
        pieces.append([*place, *counts, marks.one_line(piece["begins"][:_OPENING_CHARACTERS]), *images])
    whole = sum(source["tokens"] for source in listed["sources"])
    sources = [["source", "pieces", "tokens", "trained", "share"]] + [
        [
            source["name"],
            *(f"{source[key]:,}" for key in ("pieces", "tokens", "trained_tokens")),
            words.percent(source["tokens"], whole),
        ]
        for source in listed["sources"]
    ]
    return "\n".join(
        [
            *format_table(pieces, ">" * len(where) + ("<<>>>><<" if has_images else "<<>>>><")),
            "",
            *format_table(sources),
            "",
            "",
        ]
    )
