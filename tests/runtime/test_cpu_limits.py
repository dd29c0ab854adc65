"""A container's CPU limit, as each version of control groups states it."""

import pytest

from greenroom_runtime.cgroups import cpu_limits

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("memberships", "files", "limits"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/pod/a:b", {"pod/cpu.max": "5000 10000", "pod/a:b/cpu.max": "40000 10000"}, [4, 1]),
        ("2:memory:/x\n1:cpu,cpuacct:/x", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n"}, [3]),
        ("1:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, []),
    ],
)
def test_limits(tmp_path, memberships, files, limits):
    assert list(cpu_limits(tmp_path)) == []
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_limits(tmp_path)) == limits
