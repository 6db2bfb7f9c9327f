"""Puts the tables that run.py has saved into docs/benchmarks.md.

    update_docs.py WORK

A section's tables stand between the lines `<!-- NAME -->` and `<!-- end -->`. One that was left out keeps its own.
"""

import re
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs/benchmarks.md"


def main():
    results = Path(sys.argv[1], "results")

    def with_results(match):
        saved = results / f"{match[1]}.md"
        if not saved.exists() or "Left out" in (tables := saved.read_text().strip()):
            print(f"{match[1]}: no results")
            return match[0]
        return f"<!-- {match[1]} -->\n{tables}\n<!-- end -->"

    PAGE.write_text(re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", with_results, PAGE.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
