"""PoCL gets a thread for each core that this process may use, within a container's quota."""

import os
from functools import partial

import pytest

from bonsai.machine.cgroups import cpu_quota
from bonsai.opencl import pocl
from tests.machine.test_memory import write_tree


def v1(folder, quota):
    files = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}
    return {f"sys/fs/cgroup/cpu/{folder}/{name}": value for name, value in files.items()}


def v2(folder, quota):
    return {f"sys/fs/cgroup/{folder}/cpu.max": f"{quota} 100000"}


# The process's groups, their files, and the threads that it gets of eight cores.
TREES = {
    "no files": ("0::/", {}, 8),
    "no limit": ("1:cpu:/\n0::/", v1("", -1) | v2("", "max"), 8),
    "nonsense": ("0::/", v2("", "what"), 8),
    "more than there is": ("0::/", v2("", 1600000), 8),
    "a container": ("0::/", v2("", 250000), 3),
    "part of a core": ("0::/", v2("", 10000), 1),
    "a slice above the service": ("0::/a/b", v2("a", 200000) | v2("a/b", 400000), 2),
    "version 1 in Docker": ("3:cpuset:/\n2:cpu,cpuacct:/docker/abc", v1("", 400000), 4),
}


@pytest.mark.parametrize("tree", TREES)
def test_threads_stay_within_the_quota_and_are_pinned_only_to_all_the_cores(tree, tmp_path, monkeypatch):
    groups, files, threads = TREES[tree]
    environment = {}
    with monkeypatch.context() as patch:
        patch.setattr(pocl, "cpu_quota", partial(cpu_quota, write_tree(tmp_path, groups, files)))
        patch.setattr(os, "sched_getaffinity", lambda process: set(range(8)), raising=False)
        patch.setattr(os, "environ", environment)
        pocl.set_environment()
    assert environment["POCL_MAX_PTHREAD_COUNT"] == str(threads)
    assert ("POCL_AFFINITY" in environment) == (threads == 8)
