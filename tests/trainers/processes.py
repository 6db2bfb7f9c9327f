"""Runs the scripts of programs/ in one of the environments, alone or as several ranks."""

import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.trainers.instructions import ROOT

_PATIENCE = 900
"""Seconds, after which ranks are taken to be waiting for each other for ever."""


def python_of(environment):
    python = ROOT / f".venv-trainers-{environment}" / "bin" / "python"
    assert python.exists(), f"{python} is missing. Run tests/trainers/run."
    return python


def run(python, program, jobs, *, ranks=1, cwd):
    """Give `jobs` to a program. Returns its exit status, its output, and what each rank reported."""
    home = Path(tempfile.mkdtemp(dir=cwd))
    (home / "jobs.json").write_text(json.dumps(jobs, default=str))
    launcher = _torchrun(ranks) if ranks > 1 else ()
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    variables["DS_ACCELERATOR"] = "cpu"
    with subprocess.Popen(
        [python, *launcher, "-m", f"tests.trainers.programs.{program}", home],
        cwd=cwd,
        env={**os.environ, **variables, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=_PATIENCE)[0]
        finally:
            process.terminate()  # torchrun passes this on to its ranks, which a kill would leave running
    return process.returncode, output, [json.loads(path.read_text()) for path in sorted(home.glob("rank-*.json"))]


def reports(python, program, jobs, **options):
    status, output, found = run(python, program, jobs, **options)
    assert status == 0, output[-6000:]
    return found


def _torchrun(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return (
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
