import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import N, count_up, gather, poison, whole_numbers
from kscript.driver.threads import forced_threads
from kscript_cpu.threads import container_cpus

on_linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="looks at threads through /proc")


@pytest.fixture
def threads():
    before = ks.get_num_threads()
    with forced_threads():
        yield ks.set_num_threads
    ks.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_each_iteration_runs_once(threads, count):
    threads(count)
    for size in (0, 1, 2, 5, 64, 1001, 50_000):
        a = np.zeros(size, np.int64)
        for _ in range(30):
            count_up(a)
        assert_array_equal(a, 30 * np.arange(size))


def test_concurrent_callers(threads):
    def repeat(size):
        a = np.zeros(size, np.int64)
        for _ in range(200):
            count_up(a)
        return np.array_equal(a, 200 * np.arange(size))

    threads(3)
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(repeat, [100_001, 120_000, 7, 110_000]))


def test_an_index_error_in_any_thread_reaches_the_caller(threads):
    threads(4)
    x, out = whole_numbers(10), poison(4000)
    for position in (0, 1999, 3999):
        index = np.zeros(4000, np.int64)
        index[position] = 77
        with pytest.raises(IndexError, match="77"):
            gather(x, index, out)
    gather(x, np.ones(4000, np.int64), out)
    assert (out == x[1]).all()


def test_concurrent_first_calls_compile_once(no_cache, compiles):
    @ks.kernel
    def fill(out: ks.float32[N]):
        for i in range(N):
            out[i] = 5.0

    def call(out):
        start.wait()
        fill(out)

    start, outs = threading.Barrier(6), poison(6, 100)
    with ThreadPoolExecutor(6) as callers:
        list(callers.map(call, outs))
    assert compiles == ["fill"]
    assert (outs == 5).all()


def test_python_runs_beside_a_long_call():
    @ks.kernel(auto=False)
    def churn(progress: ks.int64[2], rounds: int):
        state = 1
        for _ in range(rounds):
            state = (state * state + 7) % 1000003
        progress[1] = state + 1

    def call_until_noticed():
        while not noticed and time.monotonic() < deadline:
            churn(progress, 1_000_000)
        seen.extend(noticed)

    progress, noticed, seen = np.zeros(2, np.int64), [], []
    churn(progress, 0)
    caller = threading.Thread(target=call_until_noticed)
    deadline, interval = time.monotonic() + 60, sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that this thread goes on only if the kernel lets go of the GIL
    try:
        caller.start()
        noticed.append(True)
    finally:
        sys.setswitchinterval(interval)
    caller.join()
    assert seen and progress[1] > 0


@on_linux
def test_workers_start_when_work_pays_then_sleep_and_survive_a_fork(python):
    script = """
        import os, time, warnings
        import numpy as np
        from calls.kernels import count_up

        def run(size):
            before, a = set(os.listdir("/proc/self/task")), np.zeros(size, np.int64)
            count_up(a)
            assert (a == np.arange(size)).all()
            return set(os.listdir("/proc/self/task")) - before

        def state(thread):
            with open(f"/proc/self/task/{thread}/stat") as stat:
                return stat.read().rpartition(")")[2].split()[0]

        run(100)  # compiling has a thread of its own
        print(len(run(100)), len(workers := run(4_000_000)))
        while any(state(worker) != "S" for worker in workers):
            time.sleep(0.01)
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            os._exit(len(run(4_000_000)))
        print(os.waitstatus_to_exitcode(os.wait()[1]), len(run(4_000_000)))
    """
    assert python(script, KSCRIPT_NUM_THREADS="3").split() == ["0", "2", "2", "0"]


@on_linux
def test_threads_default_to_the_cpus_of_the_process(python):
    script = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import kscript as ks
        print(ks.get_num_threads())
    """
    assert python(script, KSCRIPT_NUM_THREADS="") == "1"


@pytest.mark.parametrize(
    ("own", "files", "cpus"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("3:cpu,cpuacct:/gone", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
    ],
)
def test_container_limits(tmp_path, own, files, cpus):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert container_cpus(tmp_path, tmp_path / "own") == cpus


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (10**6, ValueError), (1.5, TypeError)])
def test_a_wrong_thread_count_is_refused(count, error):
    with pytest.raises(error):
        ks.set_num_threads(count)
