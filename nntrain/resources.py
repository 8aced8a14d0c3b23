"""The CPU and memory limits of this process, and limits on library threads and allocator arenas."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path, PurePath
from time import monotonic

from nntrain.arithmetic import ceil_div

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_TABLE_FILE = Path("/proc/self/mountinfo")
M_ARENA_MAX = -8  # The `mallopt` parameter, from glibc's <malloc.h>.

_OCTAL_ESCAPE_PATTERN = re.compile(r"\\([0-7]{3})")
_blas_lock = threading.Lock()
_blas_limits = ExitStack()
_blas_context_count = 0


class Stopwatch:
    """Accumulates the time during which at least one thread is inside `measure`."""

    def __init__(self) -> None:
        self._completed_seconds = 0.0
        self._start_time = 0.0
        self._depth = 0
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._completed_seconds + (monotonic() - self._start_time if self._depth else 0.0)

    @contextmanager
    def measure(self) -> Iterator[None]:
        with self._lock:
            if not self._depth:
                self._start_time = monotonic()
            self._depth += 1
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    self._completed_seconds += monotonic() - self._start_time


setup_stopwatch = Stopwatch()  # of compilation and downloads, which fill a cache and do not count toward a time limit


def get_core_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup CPU quotas allow this process to use."""
    return min([os.process_cpu_count() or 1, *_read_cgroup_cpu_quotas()])


def get_memory_limit() -> int:
    """Return the minimum, in bytes, of the physical memory, the cgroup memory limits and the process's rlimits."""
    physical_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical_memory, *_read_cgroup_memory_limits(), *_get_memory_rlimits()])


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit every loaded BLAS library to one thread inside the `with` block, and then restore the thread counts.

    NumPy's BLAS is always limited. SciPy has a separate BLAS, which is limited only if `scipy.linalg` is already
    imported. Thread counts are process-wide, so if blocks overlap on several threads, the last to exit restores them.
    """
    global _blas_context_count

    import numpy  # noqa: F401  # threadpoolctl finds only libraries that are loaded.
    from threadpoolctl import ThreadpoolController

    with _blas_lock:
        controller = ThreadpoolController().select(user_api="blas")
        if any(library["num_threads"] != 1 for library in controller.info()):
            _blas_limits.enter_context(controller.limit(limits=1))
        _blas_context_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_context_count -= 1
            if _blas_context_count == 0:
                _blas_limits.close()


def limit_library_threads() -> None:
    """Size the process-wide thread pools of OpenBLAS and Arrow. Call this before importing NumPy or PyArrow."""
    # Idle OpenBLAS threads busy-wait, and would compete for cores with the engine's threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_THREAD_LIMIT", str(get_core_count()))  # Arrow reads this, but no cgroup quota.


@cache
def limit_allocator_arenas() -> None:
    """Under a memory rlimit, stop malloc and Arrow from reserving hundreds of megabytes of address space per thread.

    Cluster schedulers set such a limit with `ulimit -v`. The change is process-wide and permanent, so only the entry
    point of a process may call this function.
    """
    if sys.platform == "linux" and _get_memory_rlimits():
        import ctypes

        # Arrow keeps mimalloc: with malloc, its CSV reader leaves a hole of one block in the heap for each column.
        os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "32MiB")
        with suppress(AttributeError):  # Not every libc has `mallopt`.
            ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Return the free pages of the heap to the OS. glibc keeps them, but does not reuse them for a large array."""
    import ctypes

    with suppress(AttributeError):  # Only glibc has `malloc_trim`.
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _read_cgroup_cpu_quotas() -> tuple[int, ...]:
    """Return the cgroup CPU quotas, rounded up to whole cores. Cached, because every predictor reads them."""
    quotas = []
    for version, directory in _iter_cgroup_directories("cpu"):
        with suppress(OSError, ValueError):  # The file may be missing, and cgroup v2 writes "max" for no quota.
            if version == 1:
                quota = int((directory / "cpu.cfs_quota_us").read_text())
                period = int((directory / "cpu.cfs_period_us").read_text())
            else:
                quota, period = map(int, (directory / "cpu.max").read_text().split())
            if quota > 0 and period > 0:  # cgroup v1 writes -1 for no quota.
                quotas.append(ceil_div(quota, period))
    return tuple(quotas)


def _read_cgroup_memory_limits() -> list[int]:
    limits = []
    for version, directory in _iter_cgroup_directories("memory"):
        with suppress(OSError, ValueError):  # The file may be missing, and cgroup v2 writes "max" for no limit.
            limits.append(int((directory / ("memory.limit_in_bytes" if version == 1 else "memory.max")).read_text()))
            if version == 1:  # This statistic includes the ancestors that are outside a container's mount.
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                limits.append(int(statistics.get("hierarchical_memory_limit", "")))
    return limits


def _iter_cgroup_directories(controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the cgroup version and the directory of this process's cgroup for `controller`, and of each ancestor.

    A container mounts only a subtree of the hierarchy, while the membership file may list the path on the host.
    """
    cgroup_by_version = {1: PurePath("/"), 2: PurePath("/")}
    for line in _read_lines(CGROUP_MEMBERSHIP_FILE):
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers:
            cgroup_by_version[2] = PurePath(cgroup_name)
        elif controller in controllers.split(","):
            cgroup_by_version[1] = PurePath(cgroup_name)
    for version, mounted_cgroup, mount_point in _find_cgroup_mounts(controller):
        cgroup = cgroup_by_version[version]
        relative_path = cgroup.relative_to(mounted_cgroup) if cgroup.is_relative_to(mounted_cgroup) else PurePath()
        for path in (relative_path, *relative_path.parents):
            yield version, mount_point / path


def _find_cgroup_mounts(controller: str) -> list[tuple[int, str, Path]]:
    """Return (cgroup version, mounted cgroup, mount point) of the usual and the actual mounts of `controller`."""
    mounts = [(1, "/", CGROUP_ROOT / controller), (2, "/", CGROUP_ROOT)]
    for line in _read_lines(MOUNT_TABLE_FILE):
        match [_unescape_mount_field(field) for field in line.split(" ")]:
            case [_, _, _, mounted_cgroup, mount_point, *_, "cgroup", _, options] if controller in options.split(","):
                mounts.append((1, mounted_cgroup, Path(mount_point)))
            case [_, _, _, mounted_cgroup, mount_point, *_, "cgroup2", _, _]:
                mounts.append((2, mounted_cgroup, Path(mount_point)))
    return list(dict.fromkeys(mounts))


def _unescape_mount_field(field: str) -> str:
    """Decode the octal escapes with which the mount table writes white space and backslashes."""
    return _OCTAL_ESCAPE_PATTERN.sub(lambda escape: chr(int(escape[1], 8)), field)


def _read_lines(path: Path) -> list[str]:
    """Return the lines of `path`, or no lines if it is unreadable."""
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def _get_memory_rlimits() -> list[int]:
    """Return the finite soft limits on the address space and the data segment, in bytes."""
    import resource

    soft_limits = [resource.getrlimit(rlimit)[0] for rlimit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return [limit for limit in soft_limits if limit != resource.RLIM_INFINITY]
