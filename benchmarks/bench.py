"""What a section of run.py is given: it runs commands in the work folder, and compares their figures with targets."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from make_corpus import QUICK_DIVISOR
from measure import clear, measure, median, row

HERE = Path(__file__).resolve().parent
TOKENIZERS = {"gpt2": "openai-community/gpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
THREE_EPOCHS = [{"pack": {"seq-len": 2048}}, {"repeat-epochs": {"epochs": 3, "batch-size": 2, "world-size": 8}}]


@dataclass(frozen=True)
class Figure:
    value: float
    detail: str
    least: float | None
    most: float | None

    @property
    def excess(self):
        """How far it is on the wrong side of its target. It is negative where there is room."""
        if self.least is not None:
            return self.least - self.value
        return 0 if self.most is None else self.value - self.most

    @property
    def measured(self):
        return f"{_rounded(self.value)} ({self.detail})" if self.detail else _rounded(self.value)

    @property
    def target(self):
        if self.least is not None:
            return f"at least {self.least:,}"
        return "" if self.most is None else f"at most {self.most:,}"


def _rounded(value):
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:,.2f}"


class Bench:
    def __init__(self, work, peers, *, is_quick):
        self.work, self.peers, self.is_quick = work, peers / "bin", is_quick
        self.results, self.figures, self.other_rows = {}, {}, []
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "VARPREP_CACHE": str(work / "cache"),
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        for folder, model in TOKENIZERS.items():
            (work / folder).mkdir(exist_ok=True)
            for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
                if not (work / folder / name).exists():
                    shutil.copyfile(hf_hub_download(model, name), work / folder / name)
        self.clean_up()

    def clean_up(self):
        clear(*(self.work / folder for folder in ("out", "cache", "examples", "rows")))

    @property
    def data(self):
        """The folder of the public datasets, or None."""
        folder = os.environ.get("VARPREP_TEST_DATA")
        return Path(folder).resolve() if folder else None

    @property
    def qwen3(self):
        """The path of Qwen3's chat template."""
        return next(self.peers.parent.glob("lib/*/site-packages/trl/chat_templates/qwen3.jinja"))

    def sized(self, count):
        """This count, or with --quick a small share of it."""
        return max(count // QUICK_DIVISOR, 1) if self.is_quick else count

    def recipe(self, name, **keys):
        """The command that runs a recipe with these keys."""
        (self.work / f"{name}.yaml").write_text(json.dumps({"output": "out", **keys}))
        return f"varprep run {name}.yaml"

    def once(self, command, *, fresh=True):
        if fresh:
            clear(self.work / "out", self.work / "cache")
        return measure(command, self.work, self.environment)

    def time(self, commands, repeats=1, *, fresh=True):
        """Time the commands in turns, so that a slow minute falls on all alike. Each gets a row of the table."""
        rounds = [
            {name: self.once(command, fresh=fresh) for name, command in commands.items()}
            for _ in range(self.sized(repeats))
        ]
        for name in commands:
            self.results[name] = result = median([results[name] for results in rounds])
            row(name, f"{result.seconds:.2f} s", f"{result.largest_mb:,.0f} MB", f"{result.total_mb:,.0f} MB")

    def reported(self, command, repeats):
        """For a program that times itself and prints JSON: what its median run printed."""
        runs = [json.loads(self.once(command, fresh=False).output) for _ in range(self.sized(repeats))]
        return sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]

    def seconds(self, name):
        return self.results[name].seconds

    def table_row(self, table, *cells):
        """A row for a table of docs/benchmarks.md that has columns of its own."""
        row(*cells)
        self.other_rows.append((table, *cells))

    def figure(self, table, what, value, *, least=None, most=None, detail=""):
        """A row for that table of docs/benchmarks.md. Of several figures with one `what`, the worst stands."""
        figure = Figure(value, detail, least, most)
        if (table, what) not in self.figures or figure.excess > self.figures[table, what].excess:
            self.figures[table, what] = figure

    def ratio(self, table, what, above, below, unit="", **bound):
        self.figure(table, what, above / below, detail=f"{_rounded(above)}{unit} ÷ {_rounded(below)}{unit}", **bound)

    def time_ratio(self, table, what, above, below, **bound):
        """The ratio of two commands that `time` has run, by their names."""
        self.ratio(table, what, self.seconds(above), self.seconds(below), " s", **bound)

    def figure_rows(self):
        """For each figure: its table, what it is, its value, its target and the verdict."""
        for (table, what), figure in self.figures.items():
            verdict = "" if self.is_quick or not figure.target else "met" if figure.excess <= 0 else "MISSED"
            yield table, what, figure.measured, figure.target, verdict
