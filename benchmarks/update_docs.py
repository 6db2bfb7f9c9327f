"""Puts the figures that run.py has saved into docs/benchmarks.md.

    update_docs.py WORK

A table stands between the lines `<!-- NAME -->` and `<!-- end -->`, and each of its rows begins with its section.
A section that has no saved figures for a table keeps the rows that it has there.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks.md"


def saved_rows(results):
    """The rows as lines, by table and section."""
    tables = defaultdict(lambda: defaultdict(list))
    for path in sorted(results.glob("*.json")):
        for table, *cells in json.loads(path.read_text()):
            tables[table][path.stem].append(f"| `{path.stem}` | {' | '.join(cells)} |")
    return tables


def main():
    tables = saved_rows(Path(sys.argv[1], "results"))

    def with_results(match):
        header, rule, *lines = match[2].splitlines()
        sections = defaultdict(list)
        for line in lines:
            sections[line.split("`")[1]].append(line)
        sections |= tables.pop(match[1], {})
        rows = [line for own in sections.values() for line in own]
        return "\n".join([f"<!-- {match[1]} -->", header, rule, *rows, "<!-- end -->"])

    page = re.sub(r"<!-- (\w+) -->\n(.*?)<!-- end -->", with_results, PAGE.read_text(), flags=re.DOTALL)
    if tables:
        sys.exit(f"{PAGE} has no table named {', '.join(tables)}")
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
