"""Runs the `varprep` command in a fork of a warm process, where a signal can be placed at an exact file event."""

import collections
import contextlib
import fcntl
import functools
import multiprocessing
import os
import resource
import shlex
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import fsspec.config

_ONE_THREAD = threading.Lock()
_CHANGES = {"os.rename": 1, "os.remove": 0, "os.rmdir": 0}  # and which argument is the path


@dataclass(frozen=True)
class Trap:
    """Just before the `nth` event that holds `text`, send a signal to the "leader", the "group" or "itself"."""

    text: str
    nth: int = 1
    number: int = signal.SIGKILL
    whom: str = "group"


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    stages = ["tokenize", "pack", "repeat_epochs"]
    modules = ["cli.main", "api", "recipes.run", "recipes.build", *(f"stages.{stage}" for stage in stages)]
    context.set_forkserver_preload(
        ["pytest", "fsspec", "s3fs", "distributed", *(f"varprep.{module}" for module in modules)]
    )
    return context


class Trial:
    def __init__(self, command, cwd, trap=None, *, environment=None, file_limit=None):
        self._notes = tempfile.TemporaryDirectory()
        environment = {**os.environ, "VARPREP_CACHE": str(Path(cwd, "cache")), **(environment or {})}
        arguments = shlex.split(command), str(cwd), trap, environment, file_limit, self._notes.name
        self.process = _context().Process(target=_main, args=arguments, daemon=True)
        self.process.start()

    def wait(self, status=0):
        self.process.join(120)
        if self.process.exitcode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        assert "Traceback" not in self.said, self.said
        assert self.process.exitcode == status, (self.process.exitcode, self.said)
        return self

    def wait_until_stopped(self):
        until(lambda: Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T")
        return self

    def go_on(self):
        os.killpg(self.process.pid, signal.SIGCONT)
        return self

    @property
    def said(self):
        return Path(self._notes.name, "said").read_text()

    @property
    def events(self):
        """Lines such as "os.rename PATH", from the command and its workers."""
        return Path(self._notes.name, "events").read_text().splitlines()

    @property
    def tasks(self):
        """The names of the markers that it wrote."""
        paths = [event.partition(" ")[2] for event in self.events if event.startswith("os.rename")]
        return collections.Counter(Path(path).name for path in paths if is_marker(Path(path)))


def run(command, cwd, trap=None, *, status=0, **keywords):
    return Trial(command, cwd, trap, **keywords).wait(status)


def is_marker(path):
    return path.suffix == ".json" and len(path.stem) == 32


def markers(folder):
    return {path.name for path in Path(folder).rglob("*.json") if is_marker(path)}


def contents(folder):
    """Every file's bytes, by its relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def _main(arguments, cwd, trap, environment, file_limit, notes):
    from varprep.cli.main import main

    assert "huggingface_hub.constants" not in sys.modules, "it would not heed a test's HF_ENDPOINT"
    multiprocessing.current_process().daemon = False  # like the real command, it may fork workers
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    # These read their settings when they were imported.
    fsspec.config.conf.clear()
    fsspec.config.set_conf_env(fsspec.config.conf, os.environ)
    if "dask" in sys.modules:
        sys.modules["dask"].config.refresh()
    os.dup2(os.open(Path(notes, "said"), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    log = os.open(Path(notes, "events"), os.O_RDWR | os.O_CREAT | os.O_APPEND)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
        log = None
    sys.dont_write_bytecode = True
    sys.addaudithook(stay_on_loopback)
    sys.addaudithook(functools.partial(_watch, log, trap, os.getpid()))
    sys.argv = ["varprep", *arguments]
    main()


def stay_on_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"the tests reach only their own servers, not {host}")


def _watch(log, trap, leader, event, arguments):
    if event in _CHANGES:
        line = f"{event} {arguments[_CHANGES[event]]}\n"
    elif event == "open" and arguments[2] & os.O_CREAT:
        line = f"open {arguments[0]}\n"
    else:
        return
    if log is None:
        return
    with _ONE_THREAD:  # the file's lock keeps out only other processes
        fcntl.lockf(log, fcntl.LOCK_EX)
        os.write(log, line.encode())
        end = os.lseek(log, 0, os.SEEK_CUR)
        fcntl.lockf(log, fcntl.LOCK_UN)
    if trap and trap.text in line:
        before = os.pread(log, end, 0).decode().splitlines(keepends=True)
        if sum(trap.text in earlier for earlier in before) == trap.nth:
            with contextlib.suppress(ProcessLookupError):
                os.kill({"leader": leader, "group": -leader, "itself": os.getpid()}[trap.whom], trap.number)
