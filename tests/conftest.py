import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """varprep notes there where inputs lie, and the tests' folders are of no use to the developer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def data() -> Path:
    """The folder of public datasets. Tests that need it are skipped when VARPREP_TEST_DATA is not set."""
    folder = os.environ.get("VARPREP_TEST_DATA")
    if not folder:
        pytest.skip("VARPREP_TEST_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def gpt2():
    """A folder with GPT-2's tokenizer, so that a test asks the Hub for nothing."""
    return _tokenizer_folder("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    """A folder with SmolLM2's tokenizer, which has a chat template."""
    return _tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


def _tokenizer_folder(name):
    from huggingface_hub import hf_hub_download

    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        path = hf_hub_download(name, file)
    return os.path.dirname(path)


@pytest.fixture
def shell(tmp_path):
    """Runs a command line in `tmp_path` as a user would, with this environment's `varprep` and a cache of its own."""

    def run(command, *, status=0, stdin=b""):
        done = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=environment, input=stdin, capture_output=True)
        done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode()
        assert "Traceback" not in done.stderr, done.stderr
        assert status is None or done.returncode == status, done.stderr
        return done

    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "VARPREP_CACHE": str(tmp_path / "cache")}
    return run


@pytest.fixture
def tiny_chunks(monkeypatch):
    """With a small `memory`, every array of some dozen entries is large."""
    from varprep.base import large

    monkeypatch.setattr(large, "CHUNK", 7)
    monkeypatch.setattr(large, "SMALLEST_FILE", 32)
