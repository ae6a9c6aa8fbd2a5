"""Kernels without annotations, and loops over arrays."""

import pickle

import numpy as np
import pytest

import kscript as ks
from language.support import N, assert_same, parse, run


@ks.kernel
def total(a, scale=1):
    result = 0
    for x in a:
        result += x
    return result * scale


def test_each_signature_gets_one_typed_kernel():
    kernel = parse("def f(a, scale=1):\n    return a.sum() * scale")
    for _ in range(3):  # the later rounds go through the native entry
        for size in (1, 5):
            assert_same(kernel(np.ones(size, np.int8)), np.int64(size))
            assert_same(kernel(np.ones(size, np.int8), 0.5), np.float64(size / 2))
            assert_same(kernel(np.ones(size, np.int8), scale=2), np.int64(size * 2))
            assert_same(kernel(scale=np.float64(2), a=np.ones((2, size), np.float32)), np.float64(size * 4))
            assert_same(kernel(np.ones((2, size), np.float32), 2.0), np.float32(size * 4))
    vector, matrix = ks.int8[:], ks.float32[:, :]
    assert kernel.signatures == [(vector, int), (vector, float), (matrix, ks.float64), (matrix, float)]


def test_specialize_gives_a_kernel_to_schedule():
    x = np.arange(100, dtype=np.float32)
    typed = total.specialize(x, 0.5)
    assert typed is total.specialize(x[:7], 2.0)
    assert typed(x, 0.5) == ks.build(total)(x, 0.5) == 2475
    with pytest.raises(TypeError, match="float32"):
        typed(np.arange(3), 0.5)
    with pytest.raises(TypeError, match=r"total\.specialize"):
        ks.Schedule(total)


def test_annotations_still_hold_where_they_are_given():
    @ks.kernel
    def scale(x: ks.float32[N], factor):
        for i in range(N):
            x[i] *= total(x[:0]) + factor
        return x

    x = np.ones(2, np.float32)
    assert run(scale, x, 3) is x
    assert x.tolist() == [3, 3]
    with pytest.raises(TypeError, match="float32"):
        scale(np.ones(2), 3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "missing"),
        (("abc",), "cannot be called with a='abc'"),
        (({1},), "a must be an array"),
        ((np.ones(2, complex),), "complex128"),
        ((np.ones(2), None), "scale"),
    ],
)
def test_arguments_without_a_type(args, message):
    with pytest.raises(TypeError, match=message):
        total(*args)


def test_pickles_with_what_it_calls():
    kernel = parse("def f(a, extra=2):\n    return total(a) + np.int8(extra)", total=total)
    assert pickle.loads(pickle.dumps(kernel))(np.arange(4)) == 8


def test_enumerate_zip_reversed_and_rows():
    @ks.kernel
    def trace(A, weights):
        digest = 0
        for n, (row, weight, odd) in enumerate(zip(A, reversed(weights), range(1, 99, 2), strict=False), start=1):
            for step, sign in ((1, 1), (2, -1)):
                row[step] = sign * n
            for x in row[1:]:
                digest = (digest * 7 + x * weight + odd) % 10007
        for place in np.ndindex(A.shape):
            A[place] += 1
        return digest

    A, weights = np.arange(16).reshape(4, 4), np.array([2, 3, 5])
    expected = A.copy()
    assert run(trace, A, weights) == trace.__wrapped__(expected, weights)
    assert_same(A, expected)


def test_a_loop_over_an_array_sees_its_own_writes():
    @ks.kernel
    def carry(a):
        for i, x in enumerate(a[:-1]):
            a[i + 1] += x
            a[i] = x * 2

    a = np.ones(5000, np.int64)
    run(carry, a)
    assert a.tolist() == [*range(2, 10000, 2), 5000]


def test_none_strings_and_functions_are_constants_of_the_signature():
    @ks.kernel
    def reduced(x, weights=None, how="sum", then=np.abs, scale=2):
        if weights is not None:
            x = x * weights
        return then(x.sum() if how == "sum" else x.min()) * scale

    x = np.array([-1.0, -3.0])
    for _ in range(2):
        assert reduced(x) == reduced(x, None) == reduced.py_func(x, None) == 8
        assert reduced(x, x) == 20
        assert reduced(x, how="min") == ks.build(reduced)(x, None, "min") == 6
        assert reduced(x, None, "sum", np.square, 1) == 16
    assert reduced.specialize(x, None)(x, scale=3) == 12


def test_lists_and_tuples_of_other_types_get_other_kernels():
    kernel = parse("def f(items, pair):\n    return items[0] + pair[1]")
    for _ in range(2):
        assert_same(kernel([1], (0, 2)), np.int64(3))
        assert_same(kernel([1, 0.5], (0, 2)), np.float64(3))
        assert_same(kernel([np.int8(1)], (0, 2)), np.int8(3))
        assert_same(kernel([1], (None, 0.5)), np.float64(1.5))


def test_later_calls_spread_nested_tuples_keywords_and_defaults():
    kernel = parse("""
        def f(x, nested, step=10, *, how="add", last=(1,)):
            return x, nested[1][0], step, how == "add", last[-1]
    """)
    for n in range(3):
        assert kernel(n, (None, (n + 1, "a"))) == (n, n + 1, 10, True, 1)
        assert kernel(n, ((), (0.5,)), last=(7, n), how="sub") == (n, 0.5, 10, False, n)
        assert kernel(nested=((), (n,)), x=2.5, step=n, how="add", last=(n,)) == (2.5, n, n, True, n)
        assert kernel(nested=((), (n,)), x=2.5, step=n, how="a" + "d" * n, last=(n,))[3] == (n == 2)


def test_tuples_are_spread():
    @ks.kernel
    def window(corner, arrays, shape=(1, 2)):
        (row, column), (A, B) = corner, arrays
        return (A + B)[row : row + shape[0], column : column + shape[1]].sum(), np.ones(shape)

    A = np.arange(12).reshape(3, 4)
    assert_same(window((1, 2), (A, A)), (np.int64(26), np.ones((1, 2))))
    assert_same(window((1, 2), shape=(2, 1), arrays=(A, -2 * A)), (np.int64(-16), np.ones((2, 1))))
    assert window.signatures[0][:2] == ((int, int), (ks.int64[:, :],) * 2)
    assert run(parse("def f(n, steps=(1, 2)):\n    return n * steps[1]"), 4) == 8
