"""What one call costs on tiny arrays, through each interface and with each kind of argument, beside numba and torch."""

import ctypes
import os
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np

import kscript as ks
from harness import installed

(N,) = ks.sizes("N")
LOOP_IN_C = """
#include "add.h"
void repeat(float *a, float *b, float *c, long length, long count) { while (count--) ks_add(a, b, c, length); }
"""
LENGTH, ROUNDS, CALLS = 16, 15, 2000


def add(a: ks.float32[N], b: ks.float32[N], c: ks.float32[N]):
    for i in range(len(a)):
        c[i] = a[i] + b[i]


def untyped(a, b, c):
    for i in range(len(a)):
        c[i] = a[i] + b[i]


def scale(a: ks.float32[N], c: ks.float32[N], factor: ks.float32 = 2.0, shift: int = 0):
    for i in range(len(a)):
        c[i] = a[i] * factor + shift


def fresh(a: ks.float32[N], b: ks.float32[N]):
    c = np.empty_like(a)
    for i in range(len(a)):
        c[i] = a[i] + b[i]
    return c


def hand_back(a: ks.float32[N], b: ks.float32[N], c: ks.float32[N]):
    for i in range(len(a)):
        c[i] = a[i] + b[i]
    return c


def total(a: ks.float32[N]):
    result = 0.0
    for i in range(len(a)):
        result += a[i]
    return result


FUNCTIONS = (add, untyped, scale, fresh, hand_back, total)
# Each statement runs with kscript's kernels. The peer is the same statement with numba's, unless one is given.
CASES = {
    "plain": ("add(a, b, c)", None),
    "built": ("built(a, b, c)", "add(a, b, c)"),
    "scheduled": ("scheduled(a, b, c)", "add(a, b, c)"),
    "loaded": ("loaded(a, b, c)", "add(a, b, c)"),
    "inferred types": ("untyped(a, b, c)", None),
    "keywords": ("add(a, b=b, c=c)", None),
    "scalars": ("scale(a, c, 1.5, 2)", None),
    "numpy scalars": ("scale(a, c, double, short)", None),
    "defaults": ("scale(a, c)", None),
    "strided": ("add(every_other, b, c)", None),
    "in place": ("add(c, b, c)", None),
    "interleaved views": ("add(every_other, b, the_rest)", None),
    "returned array": ("fresh(a, b)", None),
    "returned parameter": ("hand_back(a, b, c)", None),
    "returned scalar": ("total(a)", None),
    "queue": ("queue.submit(add, a, b, c).wait()", "pool.submit(add, a, b, c).result()"),
    "torch": ("add(ta, tb, tc)", "torch.add(ta, tb, out=tc)"),
    "torch, inferred types": ("untyped(ta, tb, tc)", "torch.add(ta, tb, out=tc)"),
    "torch, returned array": ("fresh(ta, tb)", "torch.add(ta, tb)"),
    "jax": ("fresh(ja, jb)", "(ja + jb).block_until_ready()"),
}


def arguments():
    from concurrent.futures import ThreadPoolExecutor

    names = dict(zip("abc", np.zeros((3, LENGTH), np.float32), strict=True))
    names["every_other"], names["the_rest"] = np.zeros((LENGTH, 2), np.float32).T
    names |= {"double": np.float64(1.5), "short": np.int16(2), "queue": ks.Queue(), "pool": ThreadPoolExecutor(1)}
    if installed("torch"):
        import torch

        names |= {"torch": torch} | {name: torch.zeros(LENGTH) for name in ("ta", "tb", "tc")}
    if installed("jax"):
        import jax

        names |= {name: jax.numpy.zeros(LENGTH) for name in ("ja", "jb")}
    return names


def nanoseconds(*timers):
    """The best time of each, by turns."""
    rounds = [[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)]
    return [min(times) / CALLS * 1e9 for times in zip(*rounds, strict=True)]


def from_c(compiled, names, folder):
    (folder / "loop.c").write_text(LOOP_IN_C)
    command = ["cc", "-O2", "-shared", "-fPIC", "loop.c", compiled.export_c(folder)[0], "-o", "loop.so", "-pthread"]
    subprocess.run(command, cwd=folder, check=True)
    repeat = ctypes.CDLL(os.fspath(folder / "loop.so")).repeat
    values = [*(ctypes.c_void_p(names[name].ctypes.data) for name in "abc"), *map(ctypes.c_long, (LENGTH, 100))]
    return nanoseconds(timeit.Timer(lambda: repeat(*values)))[0] / 100


def main(folder):
    import numba

    names = arguments()
    ours = names | {function.__name__: ks.kernel(function) for function in FUNCTIONS}
    theirs = names | {function.__name__: numba.njit(function) for function in FUNCTIONS}
    ours["built"], ours["scheduled"] = ks.build(ours["add"]), ks.Schedule(ours["add"]).build()
    ours["built"].save(folder / "add.ks")
    ours["loaded"] = ks.load(folder / "add.ks")
    print("| Call | kscript, ns | Peer, ns | Ratio | Peer |\n|---|---|---|---|---|")
    for label, (statement, peer) in CASES.items():
        library = label.partition(",")[0]
        if library not in ("torch", "jax") or installed(library):
            timers = timeit.Timer(statement, globals=ours), timeit.Timer(peer or statement, globals=theirs)
            mine, other = nanoseconds(*timers)
            rival = {"torch": "torch.add", "jax": "jax", "queue": "numba in a thread pool"}.get(library, "numba")
            print(f"| {label} | {mine:.0f} | {other:.0f} | {other / mine:.2f}x | {rival} |", flush=True)
    print(f"| exported, from C | {from_c(ours['built'], names, folder):.0f} | | | |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
