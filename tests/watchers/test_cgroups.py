"""Limits of control groups, on folders that are laid out as the kernel's are."""

import re
from types import SimpleNamespace

import psutil
import pytest
import torch

from memcallbacks import MemcallbacksWarning, MemoryTracker
from memcallbacks.capture.counters import cgroups
from memcallbacks.watchers.host import host_capacity, host_room
from tests.support import MIB
from tests.training import found

GIB = 1024 * MIB
TOTAL, AVAILABLE = 512 * GIB, 400 * GIB
UNLIMITED = 2**63 - 4096  # as the first version writes it
JOB = "system.slice/slurmstepd.scope/job_7"
both_versions = pytest.mark.parametrize("version", [1, 2])


class Node:
    """A large machine's `/proc/self` and one mounted hierarchy."""

    def __init__(self, folder):
        self.process, self.mount = folder / "self", folder / "control groups"
        self.process.mkdir()

    def join(self, version, path, top="/"):
        """Put the process into a group. `top` is the group that is mounted."""
        self.version = version
        own = f"0::{path}" if version == 2 else f"5:cpu,cpuacct:/other\n4:hugetlb,memory:{path}\n0::/other"
        (self.process / "cgroup").write_text(f"{own}\n")
        top, mount = (str(each).replace("\\", r"\134").replace(" ", r"\040") for each in (top, self.mount))
        kind = "cgroup2 cgroup2 rw,nsdelegate" if version == 2 else "cgroup cgroup rw,hugetlb,memory"
        (self.process / "mountinfo").write_text(
            f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 {top} {mount} rw,nosuid shared:4 - {kind}\n"
        )

    def group(self, path, limit=None, own=0, shared=0, cache=0, above=UNLIMITED):
        """A group's files. Shared memory counts as cache there, but is on neither list of file pages."""
        used, active, inactive = own + shared + cache, cache // 4, cache - cache // 4
        if self.version == 2:
            files = {"max": limit or "max", "current": used}
            stat = {"file": shared + cache, "shmem": shared, "active_file": active}
            stat |= {"inactive_file": inactive // 3, "slab_reclaimable": inactive - inactive // 3}
        else:
            files = {"limit_in_bytes": limit or UNLIMITED, "usage_in_bytes": used}
            stat = {"active_file": 0, "inactive_file": 0, "total_cache": shared + cache}
            stat |= {"total_active_file": active, "total_inactive_file": inactive}
            stat["hierarchical_memory_limit"] = min(limit or UNLIMITED, above)
        files["stat"] = "\n".join(f"{name} {size}" for name, size in stat.items())
        (self.mount / path).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.mount / path / f"memory.{name}").write_text(f"{text}\n")


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path)
    monkeypatch.setattr(cgroups, "_PROCESS", node.process)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=TOTAL, available=AVAILABLE))
    return node


def seen():
    return host_capacity(), host_room()


@both_versions
def test_a_jobs_limit_is_above_its_task_and_shared_by_all_its_processes(node, version):
    node.join(version, f"/{JOB}/step_0/user/task_0")
    node.group(f"{JOB}/step_0/user/task_0", own=2 * GIB)
    node.group(JOB, limit=32 * GIB, own=9 * GIB, shared=GIB, cache=20 * GIB)
    node.group("system.slice/slurmstepd.scope/job_8", limit=GIB)
    node.group("system.slice", own=60 * GIB)
    assert seen() == (32 * GIB, 22 * GIB)


@both_versions
def test_a_higher_limit_may_have_less_room(node, version):
    node.join(version, "/user.slice/train.scope")
    node.group("user.slice/train.scope", limit=16 * GIB, own=4 * GIB)
    node.group("user.slice", limit=64 * GIB, own=61 * GIB)
    assert seen() == (16 * GIB, 3 * GIB)


@both_versions
@pytest.mark.parametrize("path", ["/", "/docker/1f", r"/machine.slice/my\x2djob:1.scope"])
def test_a_container_with_a_namespace_or_without_has_its_own_group_mounted(node, version, path):
    node.join(version, path, top=path)
    node.group(".", limit=8 * GIB, own=3 * GIB, cache=5 * GIB)
    node.group("docker/1f", limit=GIB)  # of a container inside it
    assert seen() == (8 * GIB, 5 * GIB)


def test_the_first_version_tells_of_a_limit_above_the_container(node):
    node.join(1, "/")
    node.group(".", own=3 * GIB, above=8 * GIB)
    assert seen() == (8 * GIB, 5 * GIB)


@pytest.mark.parametrize(("path", "top"), [("/other", "/docker/1f"), ("/../other", "/")])
def test_a_mounted_group_that_the_process_is_not_in_sets_no_limit(node, path, top):
    node.join(2, path, top)
    node.group(".", limit=8 * GIB)
    assert seen() == (TOTAL, AVAILABLE)


@both_versions
def test_without_groups_or_limits_it_is_the_machine(node, version):
    assert seen() == (TOTAL, AVAILABLE)
    node.join(version, "/user.slice")
    node.group("user.slice", own=GIB)
    assert seen() == (TOTAL, AVAILABLE)


def test_a_group_that_hides_its_use_holds_at_least_this_process(node):
    node.join(2, "/")
    node.group(".", limit=64 * GIB)
    (node.mount / "memory.current").unlink()
    assert host_room() == pytest.approx(64 * GIB - psutil.Process().memory_info().rss, abs=16 * MIB)


def test_a_leaks_forecast_and_the_report_on_an_error_go_by_the_jobs_limit(node):
    node.join(2, f"/{JOB}/step_0")
    node.group(JOB, limit=4 * GIB, own=4 * GIB - 500 * MIB)
    kept, tracker = [], MemoryTracker(trace="none")
    with pytest.warns(MemcallbacksWarning, match="leaking"), pytest.raises(MemoryError), tracker:
        for _ in range(24):
            with tracker.step():
                kept.append(torch.ones(MIB, dtype=torch.uint8))
        bytearray(2**60)
    assert re.search(r"full in about (\d+) steps", found(tracker.results, "leak").message)[1] == "500"
    assert (tracker.results.oom.capacity_bytes, tracker.results.oom.free_bytes) == (4 * GIB, 500 * MIB)
