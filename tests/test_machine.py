"""Defaults follow the limits that the process runs under, read from a fake /proc and /sys."""

import os
import platform
from types import SimpleNamespace

import psutil
import pytest

from skipstone.machine import (
    available_memory_bytes,
    cpu_name,
    default_threads,
    return_freed_memory,
    total_memory_bytes,
)

GB = 10**9
V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_UNLIMITED = 9223372036854771712


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def allow_cpus(monkeypatch, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """32 cores of 2 hardware threads, and 128 GB of which 120 are available."""
    for cpu in range(64):
        siblings = f"{cpu % 32},{cpu % 32 + 32}"
        write(
            tmp_path, {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": siblings}
        )
    meminfo = "MemTotal: 125000000 kB\nMemFree:  1000 kB\nMemAvailable:   117187500 kB"
    write(tmp_path, {"proc/meminfo": meminfo})
    allow_cpus(monkeypatch, range(64))
    return tmp_path


def join_v2(root, path, files, mount=V2_MOUNT):
    write(root, {"proc/self/cgroup": f"0::{path}", "proc/self/mountinfo": mount})
    write(root / "sys/fs/cgroup", files)


def join_v1(root, path, files, top="/"):
    mounts = [
        f"33 32 0:30 {top} /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}"
        for name in ("cpuset", "cpu,cpuacct", "memory")
    ]
    mounts.append("42 32 0:39 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw")
    groups = f"4:memory:{path}\n3:cpuset:/\n2:cpu,cpuacct:{path}\n1:name=systemd:/\n0::/"
    write(root, {"proc/self/cgroup": groups, "proc/self/mountinfo": "\n".join(mounts)})
    write(root / "sys/fs/cgroup", files)


def test_a_bare_host_gives_its_physical_cores_and_available_memory(host):
    assert default_threads(host) == 32
    assert available_memory_bytes(host) == 120 * GB
    assert total_memory_bytes(host) == 128 * GB


@pytest.mark.parametrize(("cpus", "threads"), [([0, 1, 2], 3), ([0, 32, 1, 33], 2), ([63], 1)])
def test_threads_follow_the_cores_in_the_affinity_mask(host, monkeypatch, cpus, threads):
    allow_cpus(monkeypatch, cpus)
    assert default_threads(host) == threads


def test_cgroup_v2_limits_override_the_host(host):
    files = {"cpu.max": "250000 100000", "memory.max": 3 * GB, "memory.current": GB // 2}
    join_v2(host, "/", files)
    assert default_threads(host) == 2
    assert available_memory_bytes(host) == 2.5 * GB
    assert total_memory_bytes(host) == 3 * GB


@pytest.mark.parametrize(("top", "folder"), [("/", "docker/abc/"), ("/docker/abc", "")])
def test_cgroup_v1_limits_override_the_host(host, top, folder):
    files = {
        f"cpu,cpuacct/{folder}cpu.cfs_quota_us": 250000,
        f"cpu,cpuacct/{folder}cpu.cfs_period_us": 100000,
        f"memory/{folder}memory.limit_in_bytes": 3 * GB,
        f"memory/{folder}memory.usage_in_bytes": 2 * GB,
        f"memory/{folder}memory.stat": f"inactive_file 5\ntotal_inactive_file {GB}",
    }
    join_v1(host, "/docker/abc", files, top)
    assert default_threads(host) == 2
    assert available_memory_bytes(host) == 2 * GB


def test_groups_without_limits_change_nothing(host):
    join_v2(host, "/", {"cpu.max": "max 100000", "memory.max": "max", "memory.current": GB})
    assert (default_threads(host), available_memory_bytes(host)) == (32, 120 * GB)
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
    }
    join_v1(host, "/", files)
    assert (default_threads(host), available_memory_bytes(host)) == (32, 120 * GB)


def test_the_tightest_ancestor_binds_and_a_sibling_does_not(host):
    files = {
        "pod/cpu.max": "400000 100000",
        "pod/memory.max": 8 * GB,
        "pod/memory.current": 7 * GB,
        "pod/app/cpu.max": "800000 100000",
        "pod/app/memory.max": 4 * GB,
        "pod/app/memory.current": GB,
        "pod/other/cpu.max": "100000 100000",
        "pod/other/memory.max": 1000,
    }
    join_v2(host, "/pod/app", files)
    assert default_threads(host) == 4
    assert available_memory_bytes(host) == GB


def test_page_cache_counts_as_available_but_shared_memory_does_not(host):
    stat = f"anon {GB // 2}\nfile {5 * GB // 2}\nshmem {GB // 2}\n"
    stat += f"active_file {GB}\ninactive_file {GB}"
    join_v2(host, "/", {"memory.max": 3 * GB, "memory.current": 3 * GB, "memory.stat": stat})
    assert available_memory_bytes(host) == 2 * GB


def test_a_group_past_its_throttling_limit_has_nothing_available(host):
    join_v2(host, "/", {"memory.max": "max", "memory.high": GB, "memory.current": 2 * GB})
    assert available_memory_bytes(host) == 0


def test_a_quota_under_one_cpu_still_gives_a_thread(host):
    join_v2(host, "/", {"cpu.max": "20000 100000"})
    assert default_threads(host) == 1


def test_a_mount_point_may_hold_a_space(host):
    mount = V2_MOUNT.replace("fs/cgroup", r"fs/cgroup/my\040groups")
    join_v2(host, "/", {"my groups/cpu.max": "300000 100000"}, mount)
    assert default_threads(host) == 3


def test_without_proc_psutil_answers(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 12 if logical else 6)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5 * GB))
    assert default_threads(tmp_path) == 6
    assert available_memory_bytes(tmp_path) == 5 * GB
    assert cpu_name(tmp_path)


def test_the_cpu_is_named_as_the_kernel_names_it(tmp_path):
    write(
        tmp_path, {"proc/cpuinfo": "model\t\t: 85\nmodel name\t: Some  CPU @ 2.00GHz\nflags\t: x"}
    )
    assert cpu_name(tmp_path) == "Some CPU @ 2.00GHz"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc needs to be asked")
def test_freed_memory_goes_back_to_the_system():
    blocks = [b"x" * (4000 + at % 2) for at in range(10_000)]
    blocks = blocks[::100]  # These pin the heap, so that `free` alone cannot shrink it.
    before = psutil.Process().memory_info().rss
    return_freed_memory()
    assert psutil.Process().memory_info().rss < before - 30e6


def test_the_real_machine_gives_no_more_than_it_has():
    assert 1 <= default_threads() <= os.cpu_count()
    assert 0 < available_memory_bytes() <= psutil.virtual_memory().total
