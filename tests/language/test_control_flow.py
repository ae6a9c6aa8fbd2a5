"""Statements run as they do in Python."""

import numpy as np
import pytest

import kscript as ks
from language.support import M, N, assert_same, parse, run


@pytest.mark.parametrize(
    "loop",
    [
        "range(2, N)",
        "range(1, N, 3)",
        "range(N - 1, -1, -2)",
        "reversed(range(1, N, 2))",
        "range(a, N, a)",
        "range(N, 0, -a)",
    ],
)
def test_ranges_visit_what_python_visits(loop):
    kernel = parse(f"""
    def visit(x: ks.int64[N], a: int):
        digest = 0
        for i in {loop}:
            digest = (digest * 31 + i) % 1000003
        return digest
    """)
    for size in (0, 1, 2, 11):
        digest = 0
        for i in eval(loop, {"N": size, "a": 4}):
            digest = (digest * 31 + i) % 1000003
        assert run(kernel, np.zeros(size, np.int64), 4) == digest


def test_while_break_continue_and_else():
    @ks.kernel
    def collatz(starts: ks.int64[N], steps: ks.int32[N]):
        """Steps to reach 1, or -1 past 50."""
        for i in range(N):
            n = starts[i]
            if n <= 0:
                continue
            count = 0
            while n != 1:
                n = n // 2 if n % 2 == 0 else 3 * n + 1
                count += 1
                if count > 50:
                    steps[i] = -1
                    break
            else:
                steps[i] = count

    steps = np.full(5, 99, np.int32)
    run(collatz, np.array([1, 6, 0, 27, 7]), steps)
    assert steps.tolist() == [0, 8, 99, -1, 16]


def test_return_and_break_leave_nested_loops():
    @ks.kernel
    def find(A: ks.int64[M, N], wanted: int):
        for i in range(M):
            for j in range(N):
                if A[i, j] == wanted:
                    return i, j
        return -1, -1

    @ks.kernel
    def count_until(A: ks.int64[M, N], wanted: int):
        seen = 0
        for i, j in ks.grid(M, N):
            if A[i, j] == wanted:
                break
            seen += 1
        return seen

    A = np.arange(12).reshape(3, 4) % 7
    assert [run(find, A, wanted) for wanted in (0, 6, 9)] == [(0, 0), (1, 2), (-1, -1)]
    assert [run(count_until, A, wanted) for wanted in (0, 6, 9)] == [0, 6, 12]


def test_tuple_assignment_reads_before_it_writes(rng):
    @ks.kernel
    def sort(x: ks.float32[N]):
        for i in range(1, N):
            j = i
            while j > 0 and x[j - 1] > x[j]:
                x[j - 1], x[j] = x[j], x[j - 1]
                j -= 1

    @ks.kernel
    def fibonacci(n: int):
        a, b = 0, 1
        for _ in range(n):
            a, b = b, a + b
        return a

    x = rng.random(40, np.float32)
    expected = np.sort(x)
    run(sort, x)
    assert_same(x, expected)
    assert run(fibonacci, 50) == 12586269025


def test_a_local_keeps_the_value_that_it_was_given():
    @ks.kernel
    def rotate(x: ks.int64[N]):
        first = x[0]
        small: ks.int8 = 0
        for i in range(N - 1):
            x[i] = x[i + 1]
            small += x[i] * 50
        x[-1] = first
        return small

    x = np.arange(1, 5)
    assert_same(run(rotate, x), np.int8(450 - 512))
    assert x.tolist() == [2, 3, 4, 1]


def test_bounds_and_indices_from_data(rng):
    @ks.kernel
    def sparse_product(starts: ks.int32[M + 1], columns: ks.int32[N], values: ks.int64[N], x: ks.int64[:]):
        y = np.zeros(M, np.int64)
        for i in range(M):
            for at in range(starts[i], starts[i + 1]):
                y[i] += values[at] * x[columns[at]]
        return y

    dense, x = rng.integers(0, 3, (20, 30)), rng.integers(-9, 9, 30)
    rows, columns = (np.int32(part) for part in dense.nonzero())
    starts = np.searchsorted(rows, np.arange(21)).astype(np.int32)
    assert_same(run(sparse_product, starts, columns, dense[rows, columns], x), dense @ x)
    with pytest.raises(IndexError, match="axis 0 of x"):
        sparse_product(starts, columns, dense[rows, columns], x[:5])


def test_an_index_that_divides_by_a_size():
    @ks.kernel
    def flatten(A: ks.int64[M, N], out: ks.int64[M * N]):
        for i in range(M * N):
            out[i] = A[i // N, i % N]

    A, out = np.arange(35).reshape(7, 5).T, np.empty(35, np.int64)
    run(flatten, A, out)
    assert_same(out, A.ravel())


def test_only_literals_and_data_count_from_the_end():
    x = np.arange(5)
    assert run(parse("def f(x: ks.int64[N], k: int):\n    return x[-2], x[k], x[x[0] - 1]"), x, -3) == (3, 2, 4)
    shift = parse("def f(x: ks.int64[N], k: int):\n    for i in range(N):\n        x[i] = x[i - k]")
    for call in (shift, shift.py_func):
        with pytest.raises(IndexError):
            call(x, 1)
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_asserts_on_sizes_come_before_any_write():
    @ks.kernel
    def halve(x: ks.float32[N]):
        for i in range(N):
            x[i] /= 2
            if x[i] < 0:
                raise ValueError("negative {entry}")
        assert N % 2 == 0, "pairs only"

    x = np.ones(3, np.float32)
    with pytest.raises(AssertionError, match="pairs only"):
        halve(x)
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=r"negative \{entry\}"):
        halve(np.float32([1, -1]))
    run(halve, x[:2])
    assert x.tolist() == [0.5, 0.5, 1]


def test_temporaries_and_results():
    @ks.kernel
    def spread(x: ks.int32[N], n: int, *, fill: ks.float32 = 1.5):
        twice = ks.alloc_buffer((N,), "int32")
        out = np.full((n, N + 1), fill)
        for i in range(N):
            twice[i] = 2 * x[i]
        for row in range(n):
            scratch = np.zeros(x[0] + row, np.int32)
            for i in range(N):
                out[row, i] = twice[i] + len(scratch)
        return out, np.ones_like(x), n * N

    out, ones, count = run(spread, np.int32([1, 2]), 2)
    assert_same((out, ones, count), (np.float32([[3, 5, 1.5], [4, 6, 1.5]]), np.int32([1, 1]), 4))
    assert run(spread, np.int32([1]), 1, fill=7)[0].tolist() == [[3, 7]]


def test_a_temporary_that_is_too_large_is_a_memory_error():
    kernel = parse("def f(n: int, k: int):\n    t = np.zeros((n, n))\n    t[k, k] = 1\n    return t[0, k]")
    assert kernel(3, 0) == 1
    with pytest.raises(MemoryError):
        kernel(10**9, 0)
