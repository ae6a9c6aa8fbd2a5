"""`hoist` moves only work that every iteration repeats, and raises no error that the loop would not have."""

import numpy as np
import pytest

import kscript as ks
from codegen.fences import agrees, parse

PAIRS = """
def f(x: ks.int32[M, K], y: ks.int32[N, K], out: ks.int32[M, N]):
    for i, j in ks.grid(M, N):
        total = ks.int32({start})
        for k in range({terms}):
            total += {term}
        {then}
        out[i, j] = total + j
"""
USUAL = {"start": "5", "terms": "K", "term": "x[i, k]", "then": "total //= 3"}


def pairs(**changes):
    return ks.Schedule(parse(PAIRS.format_map(USUAL | changes)))


@pytest.mark.parametrize(("term", "loops"), [("x[i, k]", "j"), ("y[j, k]", "i"), ("k", "ji")])
def test_a_sum_and_its_division_leave_the_loops_that_they_ignore(term, loops):
    sch = pairs(term=term)
    for loop in loops:
        sch.hoist("total", loop)
    assert len(sch.get_loops("total")) == 3 - len(loops)
    assert ks.parse(sch.script()) == sch.kernel
    agrees(sch, [{"M": m, "N": n, "K": k} for m, n, k in ((0, 3, 2), (3, 0, 2), (3, 4, 0), (19, 23, 17))])


@pytest.mark.parametrize(
    "changes",
    [
        {"term": "x[i, k] * y[j, k]"},
        {"term": "j"},
        {"start": "j"},
        {"terms": "min(j, K)"},
        {"then": "for p in range(K): total -= j"},
        {"then": "x[i, 0] += 1"},
    ],
)
def test_work_that_changes_with_the_loop_stays(changes):
    with pytest.raises(ks.ScheduleError, match="cannot hoist"):
        pairs(**changes).hoist("total", "j")


def test_an_empty_loop_still_checks_no_index():
    sch = pairs(term="x[i, x[i, k]]")
    sch.hoist("total", "j")
    compiled, x = sch.build(), np.full((2, 3), 7, np.int32)
    compiled(x, np.empty((0, 3), np.int32), np.empty((2, 0), np.int32))
    with pytest.raises(IndexError):
        compiled(x, np.empty((1, 3), np.int32), np.empty((2, 1), np.int32))


@pytest.mark.parametrize("term", ["table[k]", "x[0, k]"])
def test_an_empty_loop_still_misses_no_key_or_row(term):
    kernel = parse(f"""
def f(x: ks.int64[M, K], out: ks.int64[M], other: ks.int64[N]):
    table = {{}}
    table[-1] = 2
    for i in range(M):
        total = 0
        for k in range(K):
            total += {term}
        out[i] = total
    for j, p in ks.grid(N, K):
        other[j] += x[0, p]
""")
    sch = ks.Schedule(kernel)
    sch.hoist("total", "i")
    agrees(sch, [[np.empty(shape, np.int64) for shape in ((0, 4), 0, 0)]])


def test_an_empty_loop_still_runs_no_loop_over_data():
    kernel = parse("""
def f(x: ks.int64[K], out: ks.float64[M]):
    for i in range(M):
        with ks.block("total"):
            total = 1.0
            for _ in range(x[0]):
                total = total * 0.5 + 1.0
        out[i] = total
""")
    sch = ks.Schedule(kernel)
    sch.hoist("total", "i")
    agrees(sch, [[np.array([1 << 62]), np.empty(0)], [np.array([3]), np.empty(2)]], lambda x, out: out.fill(1.875))
