"""What shipping costs: a fresh process on cached or saved code, torch calls, queues, and memory over a long life."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import kscript as ks
from harness import installed, race

START = """
import time
import numpy as np
a, c = np.ones((256, 256), np.float32), np.empty((256, 256), np.float32)
start = time.perf_counter()
import kscript as ks
{}
matmul(a, a, c)
print(time.perf_counter() - start)
assert (c == 256).all()
"""
MATMUL = """
M, N, K = ks.sizes("M N K")
@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]
"""
ADD = """
(N,) = ks.sizes("N")
def add(a: ks.float32[N], b: ks.float32[N], c: ks.float32[N]):
    for i in range(N):
        c[i] = a[i] + b[i] * FACTOR
"""
RUNS, TASKS, KERNELS, CALLS = 7, 50_000, 5_000, 10_000_000


def fresh_processes(folder):
    ks.build(ks.parse(MATMUL)).save(folder / "matmul.ks")
    load = f"matmul = ks.load({str(folder / 'matmul.ks')!r})"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
    for label, code, cache in (
        ("nothing cached", MATMUL, os.devnull),
        ("cached", MATMUL, folder / "cache"),
        ("loaded", load, folder / "cache"),
        ("loaded, with no cache", load, os.devnull),
    ):
        (folder / "start.py").write_text(START.format(code))
        command, variables = [sys.executable, folder / "start.py"], environment | {"KSCRIPT_CACHE_DIR": str(cache)}
        times = [float(subprocess.check_output(command, env=variables)) * 1e3 for _ in range(RUNS + 1)][1:]
        print(f"matmul's result beyond numpy's import, {label}: {statistics.median(times):.0f} ms", end=" ")
        print(f"(from {min(times):.0f} to {max(times):.0f})")


def torch_calls(folder):
    if installed("torch"):
        import torch

        add, (a, b, c) = ks.parse(ADD, {"FACTOR": 1}), (torch.ones(100) for _ in range(3))
        times = race({"kscript": partial(add, a, b, c), "torch": partial(torch.add, a, b, out=c)})
        print(
            f"call with three torch tensors: {times['kscript'] * 1e9:.0f} ns; torch.add {times['torch'] * 1e9:.0f} ns"
        )


def queues(folder):
    def nothing():
        pass

    for label, waits in (("in a chain", False), ("waiting for each", True)):
        queue, last, start = ks.Queue(), [], time.perf_counter()
        for _ in range(TASKS):
            last = [queue.submit(nothing, after=last)]
            if waits:
                last[0].wait()
        queue.wait()
        print(f"empty task, {label}: {(time.perf_counter() - start) / TASKS * 1e6:.1f} µs")


def resident_megabytes():
    gc.collect()
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


def memory(folder):
    os.environ["KSCRIPT_CACHE_DIR"] = str(folder / "cache")
    add, (a, b, c) = ks.parse(ADD, {"FACTOR": 1}), np.ones((3, 8), np.float32)
    add(a, b, c)
    before = resident_megabytes()
    for _ in range(CALLS):
        add(a, b, c)
    print(f"growth over {CALLS:,} calls: {resident_megabytes() - before:.1f} MB")
    for factor in range(KERNELS):
        ks.parse(ADD, {"FACTOR": factor})(a, b, c)
        assert c[0] == 1 + factor
    print(f"growth over {KERNELS:,} kernels built, called and dropped: {resident_megabytes() - before:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (fresh_processes, queues, memory, torch_calls):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(scratch))
