"""Follows a page of the manual as a reader would, and checks the output that it shows.

A block marked `output` is what the block before it prints. With VARPREP_REWRITE_DOCS=1 it is rewritten, not checked.
A block whose first line is a comment with a file's name is saved under that name.
"""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
WIDEST = 140


@dataclass(frozen=True)
class Block:
    page: Path
    number: int
    language: str
    code: str
    shown: str | None
    """The output that the page shows for it, if any."""

    @property
    def file(self):
        named = re.match(r"# (\w+\.(py|yaml))\n", self.code)
        return named and named[1]

    @property
    def trains(self):
        return bool(re.search(r"torch|transformers|train\.py", self.code))

    def check(self, printed):
        if self.shown is None:
            return
        lines = [line if len(line) <= WIDEST else line[: WIDEST - 2] + " …" for line in printed.splitlines()]
        printed = "".join(line.rstrip() + "\n" for line in lines)
        if os.environ.get("VARPREP_REWRITE_DOCS"):
            text = self.page.read_text()
            start, end = list(FENCED.finditer(text))[self.number + 1].span(2)
            self.page.write_text(text[:start] + printed + text[end:])
        else:
            assert _comparable(printed) == _comparable(self.shown), (
                f"{self.page.name} shows other output. If this is right, set VARPREP_REWRITE_DOCS=1:\n{printed}"
            )


def _comparable(output):
    """The stages of a pipe may print in any order, and sizes on disk vary with the libraries' versions."""
    return sorted(re.sub(r"[\d.]+ [kKM]B", "SIZE", output).splitlines())


def blocks(page):
    """A page's blocks, but for those that install something."""
    found = [*FENCED.findall((ROOT / page).read_text()), ("", "")]
    for number, (language, code) in enumerate(found[:-1]):
        next_language, shown = found[number + 1]
        if language in ("sh", "python", "yaml", "diff") and not re.match("pip install|make ", code):
            yield Block(ROOT / page, number, language, code, shown if next_language == "output" else None)


def copy_samples(folder):
    shutil.copytree(ROOT / "sample_configs", folder / "sample_configs", ignore=shutil.ignore_patterns("out"))


def extended_source(folder):
    """Puts a copy of varprep in `folder`, with the changes that the worked examples of CONTRIBUTING.md make."""
    shutil.copytree(ROOT / "varprep", folder / "varprep")
    for block in blocks("CONTRIBUTING.md"):
        first, _, rest = block.code.partition("\n")
        path = folder / first.split()[-1]
        if block.language == "python":
            with path.open("a") as file:
                file.write(rest)
        elif block.language == "diff":
            old, new = ("\n".join(line[1:] for line in rest.splitlines() if line[0] != other) for other in "+-")
            assert path.read_text().count(old) == 1, old
            path.write_text(path.read_text().replace(old, new))
    return folder
