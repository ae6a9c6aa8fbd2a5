"""Constants from outside, helpers, and kernels that call kernels."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import kscript as ks
from language.support import K, M, N, assert_same, run


@ks.inline
def clamp(x, low=0, high=1):
    if x < low:
        return low
    if x > high:
        return high
    return x


@ks.inline
def take(stack, top):
    top[0] -= 1
    return stack[top[0]]


@ks.kernel
def dot(a: ks.int64[N], b: ks.int64[N]):
    total = 0
    for i in range(N):
        total += a[i] * b[i]
    return total


def test_constants_are_read_when_the_kernel_is_defined():
    class Settings(NamedTuple):
        taps: tuple
        kind: object

    settings, shape, gain = Settings((1, 2, 1), ks.float32), (N,), 3

    @ks.kernel
    def smooth(x: ks.Buffer(shape, settings.kind)):
        out = np.zeros(N - 2, settings.kind)
        for i, k in ks.grid(N - 2, len(settings.taps)):
            out[i] += gain * settings.taps[k] * x[i + k] if gain else math.pi
        return out

    gain = 0
    assert run(smooth, np.float32([1, 2, 4, 8])).tolist() == [27, 54]


def test_a_helper_may_return_early_and_take_keywords():
    @ks.kernel
    def limit(x: ks.float32[N]):
        for i in range(N):
            x[i] = clamp(x[i], high=2) + clamp(-x[i])

    x = np.float32([-3, -0.5, 1.5, 7])
    run(limit, x)
    assert x.tolist() == [1, 0.5, 1.5, 2]


def test_helpers_with_effects_run_from_left_to_right_and_only_when_reached():
    @ks.kernel
    def evaluate(stack: ks.int64[N], top: ks.int64[1]):
        first = top[0] * 100 + take(stack, top) - take(stack, top)
        return first, top[0] > 5 and take(stack, top) > 0

    top = np.array([3])
    assert run(evaluate, np.array([1, 20, 7]), top) == (287, False)
    assert top[0] == 1


def test_a_kernel_calls_a_kernel_on_rows(rng):
    @ks.kernel
    def products(A: ks.int64[M, K], B: ks.int64[N, :]):
        C = np.empty((M, N), np.int64)
        for i, j in ks.grid(M, N):
            C[i, j] = dot(A[i], B[j])
        return C

    A, B = rng.integers(-9, 9, (5, 7)), rng.integers(-9, 9, (4, 7))
    assert_same(run(products, A, B), A @ B.T)
    with pytest.raises(ValueError, match="dot needs size"):
        products(A, B[:, :6])


def test_a_kernel_calls_one_that_has_no_source():
    x = ks.te.placeholder((N,), "int64", "x")
    double = ks.te.create_kernel([x, ks.te.compute((N,), lambda i: 2 * x[i], "out")])

    @ks.kernel
    def quadruple(a: ks.int64[M]):
        half, out = np.empty_like(a), np.empty_like(a)
        double(a, half)
        double(half, out)
        return out

    assert run(quadruple, np.arange(3)).tolist() == [0, 4, 8]
