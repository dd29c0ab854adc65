"""The limits that Linux's control groups, and so a container, put on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By version: the files with the limit and the use, and the prefix of memory.stat's totals.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


def cpu_limits(root: Path = Path("/")) -> Iterator[int]:
    """In whole cores, rounded up."""
    for version, folder in _groups(root):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        with suppress(OSError, ValueError):  # With no limit, the quota is "max" or -1.
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if quota > 0:
                yield -(-quota // period)


def memory_left(root: Path = Path("/")) -> Iterator[int]:
    """The bytes below each limit. Cached files count as free, since the kernel can drop them."""
    for version, folder in _groups(root):
        limit, used, total = _MEMORY_FILES[version]
        with suppress(OSError, ValueError):  # With no limit, it may be "max".
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            left = int((folder / limit).read_text()) - int((folder / used).read_text())
            yield left + sum(
                int(stats.get(f"{total}{age}_file", 0)) for age in ("active", "inactive")
            )


def _groups(root: Path) -> Iterator[tuple[int, Path]]:
    """The version and folder of each group that this process is in, and of those above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        # A container may see its own group as the top one, whatever its path is.
        for group in (own := Path(path.lstrip("/"))), *own.parents:
            yield 1 if controllers else 2, root / "sys/fs/cgroup" / controllers / group
