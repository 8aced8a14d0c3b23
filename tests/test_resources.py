"""The core count and the memory limit under fake cgroup trees, and the limits on BLAS and on allocators."""

import ctypes
import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from threadpoolctl import threadpool_info, threadpool_limits

from nntrain import resources
from nntrain.dataset import LazyArray
from nntrain.errors import DataError
from nntrain.io.archive import load_archive, save_archive
from nntrain.io.read_options import ReadOptions
from nntrain.io.sources import read_table

CPU_COUNT = 16
MEGABYTE = 1 << 20
PHYSICAL_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
V1_UNLIMITED_MEMORY = 9223372036854771712


@pytest.fixture(autouse=True)
def empty_caches():
    cached_functions = resources._read_cgroup_cpu_quotas, resources.limit_allocator_arenas
    for function in cached_functions:
        function.cache_clear()
    yield
    for function in cached_functions:
        function.cache_clear()


@pytest.fixture
def rlimits(monkeypatch):
    """Return a dict of fake soft rlimits, in which a missing key means unlimited."""
    limits = {}
    unlimited = resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda rlimit: (limits.get(rlimit, unlimited), unlimited))
    return limits


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch, rlimits):
    """Return a function that writes a fake /proc/self/cgroup and /sys/fs/cgroup, on a host with `CPU_COUNT` cores."""
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "MOUNT_TABLE_FILE", tmp_path / "mountinfo")
    monkeypatch.setattr(os, "process_cpu_count", lambda: CPU_COUNT)

    def write_files(membership, files):
        if membership is not None:
            resources.CGROUP_MEMBERSHIP_FILE.write_text(f"{membership}\n")
        for name, content in files.items():
            path = resources.CGROUP_ROOT / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return write_files


def make_v1_quota_files(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, CPU_COUNT, id="no cgroups"),
        pytest.param(None, {"cpu.max": "200000 100000"}, 2, id="v2 without membership file"),
        pytest.param("0::/", {"cpu.max": "max 100000"}, CPU_COUNT, id="v2 unlimited"),
        pytest.param("0::/", {"cpu.max": "250000 100000"}, 3, id="v2 rounds up"),
        pytest.param("0::/", {"cpu.max": "1000 100000"}, 1, id="v2 below one core"),
        pytest.param("0::/", {"cpu.max": "6400000 100000"}, CPU_COUNT, id="v2 above affinity"),
        pytest.param("0::/", {"cpu.max": ""}, CPU_COUNT, id="v2 malformed"),
        pytest.param("0::/a/b", {"a/cpu.max": "max 100000", "a/b/cpu.max": "400000 100000"}, 4, id="v2 leaf"),
        pytest.param("0::/a/b", {"a/cpu.max": "100000 50000", "a/b/cpu.max": "400000 100000"}, 2, id="v2 ancestor"),
        pytest.param("0::/a/b", {"a/c/cpu.max": "100000 100000"}, CPU_COUNT, id="v2 sibling"),
        pytest.param("3:cpu:/", make_v1_quota_files("cpu", -1), CPU_COUNT, id="v1 unlimited"),
        pytest.param("3:cpu,cpuacct:/a/b\n2:cpuset:/c\n0::/", make_v1_quota_files("cpu/a", 300_000), 3, id="v1 nested"),
        pytest.param("3:cpu,cpuacct:/docker/id", make_v1_quota_files("cpu", 150_000), 2, id="v1 container"),
    ],
)
def test_core_count_is_minimum_of_affinity_and_cgroup_quotas(write_cgroups, membership, files, expected):
    write_cgroups(membership, files)
    assert resources.get_core_count() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, PHYSICAL_MEMORY, id="no cgroups"),
        pytest.param("0::/", {"memory.max": "max"}, PHYSICAL_MEMORY, id="v2 unlimited"),
        pytest.param("0::/a/b", {"a/memory.max": "max", "a/b/memory.max": MEGABYTE}, MEGABYTE, id="v2 leaf"),
        pytest.param("0::/a/b", {"a/memory.max": MEGABYTE, "a/b/memory.max": 2 * MEGABYTE}, MEGABYTE, id="v2 ancestor"),
        pytest.param("0::/a/b", {"a/c/memory.max": MEGABYTE}, PHYSICAL_MEMORY, id="v2 sibling"),
        pytest.param(
            "4:memory:/", {"memory/memory.limit_in_bytes": V1_UNLIMITED_MEMORY}, PHYSICAL_MEMORY, id="v1 unlimited"
        ),
        pytest.param("4:memory:/a/b\n3:cpu:/c", {"memory/a/memory.limit_in_bytes": MEGABYTE}, MEGABYTE, id="v1 nested"),
        pytest.param("4:memory:/docker/id", {"memory/memory.limit_in_bytes": MEGABYTE}, MEGABYTE, id="v1 container"),
    ],
)
def test_memory_limit_is_minimum_of_physical_memory_and_cgroup_limits(write_cgroups, membership, files, expected):
    write_cgroups(membership, files)
    assert resources.get_memory_limit() == expected


def write_mount_table(mounted_cgroup, directory, file_system, options):
    mount_point = resources.CGROUP_ROOT / directory
    resources.MOUNT_TABLE_FILE.write_text(
        "27 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"37 36 0:33 {mounted_cgroup} {mount_point} rw,relatime shared:9 - {file_system} cgroup {options}\n"
    )


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        (
            "3:cpu,cpuacct:/a",
            ("/", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
            make_v1_quota_files("cpu,cpuacct/a", 300_000),
        ),
        ("3:cpu:/docker/id/job", ("/docker/id", "cpu", "cgroup", "rw,cpu"), make_v1_quota_files("cpu/job", 300_000)),
        ("0::/pod/id/job", ("/pod/id", "", "cgroup2", "rw"), {"job/cpu.max": "300000 100000"}),
        ("0::/a/b", ("/", "unified", "cgroup2", "rw"), {"unified/a/cpu.max": "300000 100000"}),
        ("0::/", ("/", r"cgroup\040v2", "cgroup2", "rw"), {"cgroup v2/cpu.max": "300000 100000"}),
    ],
    ids=["v1 joint mount", "v1 nested in container", "v2 nested in container", "v2 hybrid", "escaped space"],
)
def test_cgroup_directory_is_found_through_mount_table(write_cgroups, membership, mount, files):
    write_cgroups(membership, files)
    write_mount_table(*mount)
    assert resources.get_core_count() == 3


def test_v1_memory_limit_includes_ancestors_outside_the_mount(write_cgroups):
    statistics = f"cache 0\nhierarchical_memory_limit {MEGABYTE}"
    write_cgroups(
        "4:memory:/pod/id", {"memory/memory.limit_in_bytes": V1_UNLIMITED_MEMORY, "memory/memory.stat": statistics}
    )
    assert resources.get_memory_limit() == MEGABYTE


def test_image_and_model_file_checks_use_cgroup_limit(write_cgroups, tmp_path):
    write_cgroups("0::/a/b", {"a/memory.max": 20 * MEGABYTE})
    (tmp_path / "images").mkdir()
    for index in range(20):
        Image.new("L", (1024, 1024)).save(tmp_path / "images" / f"{index}.png")
    assert isinstance(read_table(tmp_path / "images", ReadOptions(size=(1024, 1024)), []).array, LazyArray)
    save_archive(tmp_path / "model.h5", "model", {"weights": np.zeros(17 * MEGABYTE, np.uint8)})
    with pytest.raises(DataError, match="memory limit"):
        load_archive(tmp_path / "model.h5", "model")


def test_arrow_thread_pool_is_limited_by_cgroup_quota(write_cgroups, monkeypatch):
    write_cgroups("0::/", {"cpu.max": "100000 100000"})
    monkeypatch.setattr(os, "environ", {})
    resources.limit_library_threads()
    command = [sys.executable, "-c", "import pyarrow; print(pyarrow.cpu_count())"]
    assert subprocess.check_output(command, env=os.environ, text=True) == "1\n"


@pytest.mark.parametrize("rlimit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_memory_limit_honors_rlimit_below_cgroup_limit(write_cgroups, rlimits, rlimit):
    write_cgroups("0::/", {"memory.max": 2 * MEGABYTE})
    rlimits[rlimit] = MEGABYTE
    assert resources.get_memory_limit() == MEGABYTE


@pytest.mark.skipif(sys.platform != "linux", reason="requires mallopt")
@pytest.mark.parametrize(
    ("limits", "expected_calls", "expected_environment"),
    [
        ({}, [], {}),
        ({resource.RLIMIT_AS: MEGABYTE}, [(resources.M_ARENA_MAX, 1)], {"MIMALLOC_ARENA_RESERVE": "32MiB"}),
    ],
)
def test_arenas_are_limited_only_under_memory_rlimit(rlimits, limits, expected_calls, expected_environment):
    rlimits.update(limits)
    calls = []
    environment = {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=lambda *args: calls.append(args)))
        monkeypatch.setattr(os, "environ", environment)
        resources.limit_allocator_arenas()
    assert calls == expected_calls
    assert environment == expected_environment


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture
def two_blas_threads():
    with threadpool_limits(2, user_api="blas"):
        if get_blas_thread_counts() != {2}:
            pytest.skip("threadpoolctl cannot control this BLAS library")
        yield


def test_blas_is_limited_to_one_thread_inside_context(two_blas_threads):
    with resources.limit_blas_threads():
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == {2}


def test_blas_thread_count_is_restored_after_exception(two_blas_threads):
    with pytest.raises(RuntimeError, match="injected failure"), resources.limit_blas_threads():
        raise RuntimeError("injected failure")
    assert get_blas_thread_counts() == {2}


def test_overlapping_blas_contexts_restore_thread_count_on_last_exit(two_blas_threads):
    first, second = resources.limit_blas_threads(), resources.limit_blas_threads()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    counts_during_second = get_blas_thread_counts()
    second.__exit__(None, None, None)
    assert counts_during_second == {1}
    assert get_blas_thread_counts() == {2}
