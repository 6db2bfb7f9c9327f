import pytest

from varprep.base import machine

JOB = "slurm/job_7"


@pytest.mark.parametrize(
    ("memberships", "limits"),
    [
        (
            f"0::/{JOB}/step_0/task_0\n",
            {f"{JOB}/memory.max": "5000000", f"{JOB}/step_0/memory.max": "max", "slurm/cpu.max": "50000 100000"},
        ),
        (
            f"5:cpu,cpuacct:/{JOB}\n4:memory:/{JOB}/step_0\n1:name=systemd:/other\n",
            {
                f"memory/{JOB}/memory.limit_in_bytes": "5000000",
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/other/memory.limit_in_bytes": "1000",
                f"cpu/{JOB}/cpu.cfs_quota_us": "100000",
                f"cpu/{JOB}/cpu.cfs_period_us": "100000",
            },
        ),
        ("0::/docker/not-mounted-here\n", {"memory.max": "5000000", "cpu.max": "100000 100000"}),
    ],
    ids=["Slurm on cgroup v2", "Slurm on cgroup v1", "a container"],
)
def test_the_limits_of_the_processs_own_group_and_of_those_above_it_count(tmp_path, monkeypatch, memberships, limits):
    for name, text in {"memberships": memberships, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64), raising=False)
    assert (machine.memory(), machine.cores()) == (5_000_000, 1)
