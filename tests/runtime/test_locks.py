import errno
import os

import pytest

from varprep.runtime import locks


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_without_flock_a_job_that_was_killed_on_another_machine_locks_nobody_out(tmp_path, monkeypatch, number):
    def flock(descriptor, operation):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "lock").write_text("4242\nanother-machine\n")
    locks.acquire(str(tmp_path / "work"))(True)
    assert not (tmp_path / "work").exists()
