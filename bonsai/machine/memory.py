"""How much more RAM this process may take: what is free, within a container's limit and `ulimit`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from bonsai.machine.cgroups import groups

# Threads that start later each take address space for a stack and a heap, though they touch little of it.
_THREADS_BYTES = 512 << 20


class Headroom(NamedTuple):
    bytes: int
    limit: str = ""  # what leaves less than the machine's free RAM, if anything does


class _Controller(NamedTuple):
    """The names in one version of the cgroup memory controller."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # in memory.stat


_V1 = _Controller(
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    page_cache=("total_active_file", "total_inactive_file"),
)
_V2 = _Controller(
    limits=("memory.max", "memory.high"),  # past the second, the kernel throttles the process
    usage="memory.current",
    page_cache=("active_file", "inactive_file"),
)


def headroom(root: Path = Path("/")) -> Headroom:
    free = Headroom(psutil.virtual_memory().available)
    least = min([free, *_under_cgroups(root), *_under_ulimits()])
    return least._replace(bytes=max(least.bytes, 0))


def _under_cgroups(root: Path) -> Iterator[Headroom]:
    for folder, version in groups("memory", root):
        with suppress(OSError, ValueError):
            yield from _under_cgroup(folder, _V1 if version == 1 else _V2)


def _under_cgroup(folder: Path, controller: _Controller) -> Iterator[Headroom]:
    used = int((folder / controller.usage).read_text())
    figures: dict[str, str] = {}
    with suppress(OSError):  # a sandbox may have no such file
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    # The model's file counts as used once it has been read, but the kernel gives those pages up when asked.
    used -= sum(int(figures.get(name, 0)) for name in controller.page_cache)
    # In version 1 this covers the ancestors that a container cannot see.
    limits = [figures.get("hierarchical_memory_limit", "max")]
    for name in controller.limits:
        with suppress(OSError):
            limits.append((folder / name).read_text().strip())
    for limit in limits:
        if limit != "max":
            yield Headroom(int(limit) - used, limit="the cgroup's memory limit")


def _under_ulimits() -> Iterator[Headroom]:
    if sys.platform == "linux":  # macOS does not enforce them
        process = psutil.Process()
        sizes = process.memory_info()
        for name, resource, used in (
            ("ulimit -v", psutil.RLIMIT_AS, sizes.vms),
            ("ulimit -d", psutil.RLIMIT_DATA, sizes.data),
        ):
            limit, _ = process.rlimit(resource)
            if limit != psutil.RLIM_INFINITY:
                yield Headroom(limit - used - _THREADS_BYTES, limit=name)
