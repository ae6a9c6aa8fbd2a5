import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import N, add, matmul, reverse, scale, whole_numbers


@pytest.mark.parametrize("size", [1, 13, 5003])
@pytest.mark.parametrize("step", [1, -2])
def test_elementwise_kernels_work_in_place(size, step):
    a, b = whole_numbers(size * abs(step))[::step], whole_numbers(size, seed=1)
    expected = 4 * (a + 2 * b)
    for arguments in [(a, b, a), (b, a, a), (a, a, a), (a, a, a)]:
        add(*arguments)
    assert_array_equal(a, expected)


def test_disjoint_views_of_one_array():
    grid = whole_numbers(50, 60)
    expected = grid.copy()
    for source, destination in [
        (np.s_[:25], np.s_[25:]),
        (np.s_[:, ::2], np.s_[:, 1::2]),
        (np.s_[:, 30:], np.s_[:, :30]),
    ]:
        scale(grid[source], grid[destination])
        expected[destination] = 2 * expected[source]
    assert_array_equal(grid, expected)


def test_an_output_whose_axes_interleave_without_touching():
    x, storage = whole_numbers(3, 2), np.zeros(8, np.float32)
    out = as_strided(storage, (3, 2), (8, 12))
    scale(x, out)
    assert_array_equal(out, 2 * x)


@ks.kernel
def both_ways(x: ks.float32[N], up: ks.float32[N], down: ks.float32[N]):
    for i in range(N):
        up[i] = x[i] + 1
        down[i] = x[i] - 1


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda a: add(a[0, 1:], a[1, 1:], a[0, :-1]), "a and c"),
        (lambda a: add(a[1], a[0, ::-1], a[0]), "b and c"),
        (lambda a: scale(a.T, a), "x and out"),
        (lambda a: reverse(a[0], a[0]), "x and out"),
        (lambda a: matmul(a, a.copy(), a), "A and C"),
        (lambda a: both_ways(a[0], a[1], a[1]), "up and down"),
    ],
)
def test_other_overlaps_name_both_arguments(call, names):
    array = whole_numbers(64, 64)
    for _ in range(2):
        with pytest.raises(ValueError, match=names):
            call(array)
    assert_array_equal(array, whole_numbers(64, 64))


def test_a_schedule_cannot_make_an_unsafe_kernel_run_in_place():
    sch = ks.Schedule(reverse)
    sch.cache_read("out", "x", "global")
    x = whole_numbers(64)
    with pytest.raises(ValueError, match="x and out"):
        sch.build()(x, x)


@pytest.mark.parametrize(
    "build", [ks.build, lambda kernel: ks.Schedule(kernel).build(), lambda k: ks.parse(k.script())]
)
def test_an_elementwise_kernel_sees_its_own_writes(build):
    built = build(both_ways)
    for size in (3, 1001):
        x, down = whole_numbers(size), whole_numbers(size, seed=1)
        expected = x.copy(), down.copy()
        both_ways.py_func(expected[0], *expected)
        built(x, x, down)
        assert_array_equal((x, down), expected)


def test_a_schedule_that_rereads_its_input_gets_a_copy():
    @ks.kernel
    def two_steps(x: ks.float32[N], out: ks.float32[N], other: ks.float32[N]):
        doubled = np.empty(N, np.float32)
        for i in range(N):
            doubled[i] = 2 * x[i]
        for i in range(N):
            out[i] = doubled[i] + 1
        for i in range(N):
            other[i] = doubled[N - 1 - i]

    sch = ks.Schedule(two_steps)
    sch.compute_inline("doubled")
    built = sch.build()
    for _ in range(2):
        x, other = np.arange(30, dtype=np.float32), np.empty(30, np.float32)
        built(x, x, other)
        assert (x.tolist(), other.tolist()) == (list(range(1, 60, 2)), list(range(58, -1, -2)))
