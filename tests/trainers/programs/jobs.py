"""The other end of `processes.run`."""

import json
import os
import sys
from pathlib import Path


def serve(work):
    """Report what `work` returns for each of the named jobs."""
    home = Path(sys.argv[1])
    results = {name: work(job) for name, job in json.loads((home / "jobs.json").read_text()).items()}
    (home / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
