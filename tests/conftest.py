import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data() -> Path:
    """The folder of public datasets. Tests that need it are skipped when VARPREP_TEST_DATA is not set."""
    folder = os.environ.get("VARPREP_TEST_DATA")
    if not folder:
        pytest.skip("VARPREP_TEST_DATA is not set")
    return Path(folder).resolve()
