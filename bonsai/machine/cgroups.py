"""The control groups that limit this process, as a container's do."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def groups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder and the cgroup version of each group that may bind it. A folder need not exist."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in memberships:
        _, names, path = line.split(":", 2)
        if names and controller not in names.split(","):
            continue
        version = 1 if names else 2
        mount = root / "sys/fs/cgroup" / (controller if version == 1 else "")
        # Each ancestor's limit binds too. A container may have only its own group, at the top of the mount.
        group = PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents):
            yield mount / each, version


def cpu_quota(root: Path = Path("/")) -> int | None:
    """How many cores' time this process may take, rounded up. None if there is no limit."""
    quotas = []
    for folder, version in groups("cpu", root):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        with suppress(OSError, ValueError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            if quota not in ("-1", "max"):
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)
