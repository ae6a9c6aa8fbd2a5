"""The same unannotated functions under @ks.kernel and @numba.njit: their speed, first call and later calls.

python examples/benchmarks/numba_style.py
"""

import functools
import os
import statistics
import tempfile
import time

import numba
import numpy as np
from numba import typed

import kscript as ks
from harness import Table, check, describe_machine, race

MILLION = 1_000_000


def total(a):
    result = 0
    for x in a:
        result += x
    return result


def total_in_parallel(a):
    result = 0
    for i in numba.prange(len(a)):
        result += a[i]
    return result


def expression(a, b):
    return a * b - 4.1 * a > 2.5 * b


def ordered(a):
    return np.sort(a)


def median(a):
    return np.median(a)


def running(a):
    return np.cumsum(a)


def masked(a):
    return a[a > 0]


def corner(a, place):
    return a[place]


def gather(x, indices, out):
    for i in range(len(out)):
        out[i] = x[indices[i]]
    return out


def smoothed(start, steps):
    u, v = start.copy(), start.copy()
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
        u, v = v, u
    return u


def filter_with(container):
    def positives(a):
        kept = container()
        for x in a:
            if x > 0:
                kept.append(x)
        return kept

    return positives


def count_with(container, int64):
    def count(keys):
        counts = container.empty(int64, int64)
        for key in keys:
            counts[key] = counts.get(key, 0) + 1
        return counts

    return count


def plain(result):
    """Any result as an array."""
    return np.array(list(result.items() if hasattr(result, "items") else result) if hasattr(result, "pop") else result)


def compare(table, label, ours, theirs, *args):
    check(label, plain(ours(*args)), plain(theirs(*args)))
    table.add(label, race({"kscript": functools.partial(ours, *args), "numba": functools.partial(theirs, *args)}))


def first_call(decorate, function, args):
    """The median of five compiles in a process that has compiled before, with nothing from the cache."""
    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as os.environ["KSCRIPT_CACHE_DIR"]:
            start = time.perf_counter()
            decorate(function)(*args)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    rng = np.random.default_rng(0)
    integers, (a, b) = rng.integers(-1000, 1000, MILLION), rng.standard_normal((2, MILLION))
    filters = filter_with(ks.List), filter_with(typed.List)
    counts = count_with(ks.Dict, ks.int64), count_with(typed.Dict, numba.int64)
    parallel = numba.njit(parallel=True)
    print(describe_machine())
    table = Table(["numba"])

    compare(table, "sum of 1e6 int64 (numba in parallel)", ks.kernel(total), parallel(total_in_parallel), integers)
    compare(table, "array expression, 1e6 (numba in parallel)", ks.kernel(expression), parallel(expression), a, b)
    for size in (10_000, MILLION):
        args = a[:size], rng.integers(size, size=size), np.empty(size)
        compare(table, f"gather of {size:.0e} (numba checks no index)", ks.kernel(gather), numba.njit(gather), *args)
    compare(
        table,
        "20 sweeps of 500² that swap arrays",
        ks.kernel(smoothed),
        numba.njit(smoothed),
        rng.random((500, 500)),
        20,
    )
    ours, theirs = ks.kernel(filters[0]), numba.njit(filters[1])
    for share, values in (("half", a), ("a tenth", a - 1.28), ("all", abs(a))):
        compare(table, f"filter 1e6 into a list, keeping {share}", ours, theirs, values)
    compare(table, "later call: filter 4 into a list", ours, theirs, a[:4])
    compare(table, "later call: mask on 4", ks.kernel(masked), numba.njit(masked), a[:4])
    for label, function in (("sort", ordered), ("median", median), ("cumsum", running), ("mask", masked)):
        compare(table, f"{label} of 1e5", ks.kernel(function), numba.njit(function), a[:100_000])
    ours, theirs = ks.kernel(counts[0]), numba.njit(counts[1])
    for distinct in (1000, 100_000, 1 << 40):
        compare(table, f"count 1e6 keys below {distinct:.0e}", ours, theirs, rng.integers(distinct, size=MILLION))
    compare(table, "later call: with a tuple", ks.kernel(corner), numba.njit(corner), a[:4].reshape(2, 2), (1, 0))
    compare(table, "later call: sum of 4", ks.kernel(total), numba.njit(total), integers[:4])
    compare(table, "later call: array expression on 4", ks.kernel(expression), numba.njit(expression), a[:4], b[:4])

    for label, functions, args in (
        ("sum", (total, total), (integers,)),
        ("array expression", (expression, expression), (a, b)),
        ("filter", filters, (a,)),
        ("count", counts, (integers,)),
    ):
        times = map(first_call, (ks.kernel, numba.njit), functions, (args, args))
        table.add(f"first call: {label}", dict(zip(("kscript", "numba"), times, strict=True)))


if __name__ == "__main__":
    main()
