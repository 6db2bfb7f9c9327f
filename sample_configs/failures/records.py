"""Print records to try the samples on, made from the sources of Python's own library.

Usage: python records.py text|completions|pairs
"""

import json
import os
import sys
from pathlib import Path


def modules():
    return [path.read_text("utf-8") for path in sorted(Path(os.__file__).parent.glob("*.py"))]


def text():
    return [{"text": module} for module in modules()]


def completions():
    """The start of a function, and the rest of it."""
    starts = [part for module in modules() for part in module.split("\ndef ")[1:]]
    functions = [part.split("\n\n\n")[0].partition("\n") for part in starts]
    return [{"prompt": f"def {head}\n", "completion": body} for head, _, body in functions if body.strip()]


def pairs():
    """A function's own body is preferred to that of the one before it."""
    records = completions()
    return [
        {
            "prompt": record["prompt"],
            "chosen": record["completion"],
            "rejected": records[number - 1]["completion"],
            "difficulty": len(record["completion"]),
        }
        for number, record in enumerate(records)
    ]


if __name__ == "__main__":
    kinds = {"text": text, "completions": completions, "pairs": pairs}
    if len(sys.argv) != 2 or sys.argv[1] not in kinds:
        sys.exit(__doc__)
    for record in kinds[sys.argv[1]]():
        print(json.dumps(record))
