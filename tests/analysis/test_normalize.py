"""How statements become blocks, and what is refused as provably wrong."""

import textwrap

import numpy as np
import pytest

import kscript as ks

M, N, K = ks.sizes("M N K")
NAMES = {"M": M, "N": N, "K": K, "f32": ks.float32}


def kernel(body, signature="A: f32[M, K], B: f32[K, N], C: f32[M, N]"):
    return ks.parse(f"def f({signature}):\n{textwrap.indent(textwrap.dedent(body), '    ')}", NAMES)


EXPLICIT = """
for i, j, k in ks.grid(M, N, K):
    with ks.block("C"):
        vi, vj, vk = ks.axis.remap("SSR", [i, j, k])
        with ks.init():
            C[vi, vj] = ks.float32(0)
        C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
"""


@pytest.mark.parametrize(
    "body",
    [
        "for i, j in ks.grid(M, N):\n    C[i, j] = 0.0\n    for k in range(K):\n        C[i, j] += A[i, k] * B[k, j]",
        """
        for a, b in ks.grid(M, N):
            C[a, b] = 0
        for i, j, k in ks.grid(M, N, K):
            C[i, j] += A[i, k] * B[k, j]
        """,
        """
        for i, j in ks.grid(M, N):
            with ks.block("C"):
                C[i, j] = 0.0
                for k in range(K):
                    C[i, j] = A[i, k] * B[k, j] + C[i, j]
        """,
    ],
)
def test_spellings_give_the_same_kernel(body):
    assert kernel(body) == kernel(EXPLICIT)


def test_a_fill_that_is_read_first_stays_a_block(rng):
    body = """
    for i in range(N):
        out[i] = 1.0
    for i, k in ks.grid(N, 3):
        out[i] += x[i]
        x[i] = out[N - 1 - i]
    """
    made = kernel(body, "x: f32[N], out: f32[N]")
    assert ks.Schedule(made).get_blocks() == ["out", "out_1", "x"]
    found, expected = ([np.arange(5, dtype=np.float32), np.empty(5, np.float32)] for _ in range(2))
    made(*found)
    made.py_func(*expected)
    np.testing.assert_array_equal(found, expected)


def test_an_update_of_each_cell_once_is_not_fused(rng):
    made = kernel("for i in range(N):\n    y[i] += x[i] * x[i]", "x: f32[N], y: f32[N]")
    x, y = rng.random((2, 1000), np.float32)
    expected = y + x * x
    made(x, y)
    np.testing.assert_array_equal(y, expected)


def test_scratch_that_each_iteration_fills_is_private(rng):
    body = """
    row = np.empty(N, np.float32)
    for i in range(M):
        for j in range(N):
            row[j] = x[i, j] * 2
        for j in range(N):
            out[i, j] = row[N - 1 - j]
    """
    sch = ks.Schedule(kernel(body, "x: f32[M, N], out: f32[M, N]"))
    sch.parallel("i")
    x, out = rng.random((2, 300, 200), np.float32)
    sch.build()(x, out)
    np.testing.assert_array_equal(out, x[:, ::-1] * 2)


def test_scratch_that_carries_values_is_shared():
    body = """
    last = np.zeros(N, np.float32)
    for i, j in ks.grid(M, N):
        out[i, j] = last[j]
        last[j] = x[i, j]
    """
    with pytest.raises(ks.ScheduleError, match="last"):
        ks.Schedule(kernel(body, "x: f32[M, N], out: f32[M, N]")).parallel("i")


def test_blocks_in_a_loop_that_is_not_an_axis_keep_their_order():
    body = """
    t = ks.alloc_buffer((N,))
    for step in range(3):
        for i in range(N):
            with ks.block("t"):
                vi = ks.axis.remap("S", [i])
                t[vi] = x[N - 1 - vi] + 1
        for j in range(N):
            with ks.block("x"):
                vj = ks.axis.remap("S", [j])
                x[vj] = t[vj] * 2
    """
    sch = ks.Schedule(kernel(body, "x: f32[N]"))
    sch.vectorize("i")
    with pytest.raises(ks.ScheduleError):
        sch.compute_at("t", "j")
    x = np.arange(4, dtype=np.float32)
    sch.build()(x)
    np.testing.assert_array_equal(x, np.arange(4)[::-1] * 8 + 14)


def test_an_argmax_that_starts_high_keeps_its_start_on_a_tie():
    body = """
    best = x[0]
    place = N
    for i in range(N):
        if x[i] > best:
            best = x[i]
            place = i
    return place
    """
    assert kernel(body, "x: f32[N]")(np.ones(100, np.float32)) == 100


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("for i in range(N):\n    out[i + 1] = x[i]", "reaches N, outside axis 0 of out"),
        ("for i in range(N):\n    out[i] = x[i - 1]", "reaches -1"),
        ("t = np.empty(N)\nfor i in range(N):\n    out[i] = t[i]", "nothing has written"),
        ("t = np.empty(1)\nfor i in range(N):\n    t[0] += x[i]", "nothing has written"),
        ("t = np.empty(N + 1)\nfor i in range(N):\n    t[i] = 1\nfor i in range(N):\n    out[i] = t[i + 1]", "nothing"),
        ("for i in ks.parallel(N - 1):\n    x[i + 1] += x[i]", r"iteration i=\d reads x\[\d\]"),
    ],
)
def test_provable_mistakes_are_refused(body, words):
    with pytest.raises(ks.KernelError, match=words):
        kernel(body, "x: f32[N], out: f32[N]")


def test_a_reduction_axis_declared_spatial_is_refused():
    with pytest.raises(ks.KernelError, match="vk is declared spatial"):
        kernel(EXPLICIT.replace("SSR", "SSS"))


@pytest.mark.parametrize(
    ("body", "fits", "overruns"),
    [
        ("for i in range(N):\n    out[i] = x[2 * i]", 7, 6),
        ("for i in range(N):\n    if i % 3 != 0:\n        out[i] = x[i]", 3, 2),
        ("for i in range(N):\n    for j in range(i):\n        out[i] += x[i + j]", 6, 5),
        ("for i in range(N):\n    out[i] = x[i * i // 2]", 5, 4),
    ],
)
def test_indices_that_depend_on_sizes_are_checked_exactly_and_first(body, fits, overruns):
    made, out = kernel(body, "x: f32[M], out: f32[N]"), np.zeros(4, np.float32)
    with pytest.raises(IndexError, match="axis 0 of x"):
        made(np.ones(overruns, np.float32), out)
    assert not out.any()
    made(np.ones(fits, np.float32), out)
    assert out[1] == 1


def test_an_index_under_a_condition_on_data_is_checked_when_reached():
    made = kernel("for i in range(N):\n    if x[i] > 0:\n        x[i + 1] = 0", "x: f32[N]")
    made(np.float32([1, 1, 0]))
    with pytest.raises(IndexError):
        made(np.float32([0, 0, 1]))


def test_inlining_may_not_hide_an_index_error():
    body = """
    t = np.empty(N, np.float32)
    for i in range(N):
        t[i] = x[0]
    for j in range(M):
        out[j] = t[j]
    """
    made = kernel(body, "x: f32[N], out: f32[M]")
    with pytest.raises(ks.ScheduleError, match="no longer be checked"):
        ks.Schedule(made).compute_inline("t")
    with pytest.raises(IndexError):
        made(np.ones(2, np.float32), np.ones(3, np.float32))
