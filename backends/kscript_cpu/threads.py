"""This process's thread pool: how many threads it uses, loading it on first need, and restarting it after a fork."""

import ctypes
import math
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kscript.ir.limits import deep_recursion
from kscript_cpu.jit import load_for_good
from kscript_cpu.records import MAX_THREADS, PARALLEL_FOR, POOL, Pool

_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_ENDLESS_WORK = 1 << 62


def _quota(folder: Path) -> float:
    """The CPUs that one control group allows, in version 2 or 1 of the interface."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    return math.inf


def container_cpus(root: Path = _CGROUP_ROOT, own_cgroups: Path = _OWN_CGROUPS) -> float:
    """The tightest CPU quota of this process's control groups and of those above them."""
    folders = []
    with suppress(OSError):
        for line in own_cgroups.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders += [root / controllers / part for part in (group, *group.parents)]
    return min(map(_quota, folders), default=math.inf)


def default_threads() -> int:
    if text := os.environ.get("KSCRIPT_NUM_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
            raise ValueError(f"KSCRIPT_NUM_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
        return int(text)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(usable, container_cpus(), MAX_THREADS))


@dataclass(slots=True)
class _Settings:
    threads: int = 0  # until it is first needed
    forced: int = 0  # how many `forced_threads` blocks are open
    pool: Pool | None = None
    parallel_for: int = 0

    def apply(self) -> None:
        if self.pool is not None:
            self.pool.threads = max(get_num_threads(), 2 if self.forced else 1)
            self.pool.least_work = _ENDLESS_WORK if self.forced else 0

    def forget_workers(self) -> None:
        """A forked child has none of its parent's threads, and starts its own when it needs them."""
        if self.pool is not None:
            used = Pool.shares.offset + ctypes.sizeof(self.pool.shares[0]) * min(self.pool.workers + 2, MAX_THREADS)
            ctypes.memset(ctypes.addressof(self.pool), 0, used)
            self.apply()


_settings = _Settings()
os.register_at_fork(after_in_child=_settings.forget_workers)


def get_num_threads() -> int:
    """How many threads a parallel loop may use."""
    _settings.threads = _settings.threads or default_threads()
    return _settings.threads


def set_num_threads(count: int) -> None:
    """Let parallel loops use up to `count` threads, the calling one included."""
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    _settings.threads = int(count)
    _settings.apply()


@contextmanager
def forced_threads() -> Iterator[None]:
    """Send even tiny parallel loops to at least two threads, so that tests run the code that large inputs run."""
    _settings.forced += 1
    try:
        _settings.apply()
        yield
    finally:
        _settings.forced -= 1
        _settings.apply()


def parallel_for_address() -> int:
    with deep_recursion():
        if _settings.pool is None:
            get_num_threads()
            library = load_for_good("pool", [PARALLEL_FOR, POOL])
            _settings.pool, _settings.parallel_for = Pool.from_address(library[POOL]), library[PARALLEL_FOR]
            _settings.apply()
    return _settings.parallel_for
