"""The functions of numpy and math that a kernel may call beyond the elementwise ones and the reductions."""

import numpy as np
import pytest

import kscript as ks
from language.support import as_numpy_does, assert_same, run


@pytest.mark.parametrize(
    "body",
    [
        "return np.linalg.norm(A), np.linalg.norm(n), np.linalg.norm(a, 1), np.linalg.norm(A, np.inf, axis=1)",
        "return np.outer(a, n), np.cross(a[:3], A[1, :3]), np.trace(A), np.diag(n), np.eye(len(a), dtype='f4')",
        "return np.diff(A), np.diff(a > 0), np.roll(a, -9), np.flip(A), np.linspace(np.float32(a[0]), 9, len(a))",
        "a[2] = np.nan; return np.nansum(a), np.nanmean(a), np.isclose(a, a + 1e-9), np.allclose(n, n + 1)",
        "return np.where(a > 0)[0], np.bincount(n), np.concatenate((A, A[1:] > 0)), 3 in n, a.std(ddof=1)",
        "a[2] = np.nan; return np.sort(a, kind='stable'), np.argsort(n, kind='stable'), np.median(a), np.median(A)",
        "n.sort(); return np.searchsorted(n, 1), np.searchsorted(n, A, side='right')",
        "return math.gcd(n[2], -6), math.isqrt(len(a) ** 18 - 1), math.hypot(3, len(a)), math.log(len(a), 2)",
        "np.add(a, 1, out=A[0]); return a.clip(0, 1), np.clip(a, None, 2), n[0].item(), np.shape(A)[1], sum(A.flat)",
        "A[[0, 1]] = A[[1, 0]]; a[n] = A[0]; a[a < 0] *= -2; n[n[:2]] += 1; rows = [3, 0]; return A[rows], A[:, n]",
        "return np.array(sorted(n), np.dtype('int8')), np.ones(2, np.result_type(n, np.float32, 1.0))",
        "return np.roll(A, n[0], axis=1), np.roll(A, -2), np.flip(A, 1), np.diff(A, axis=0), np.sort(A, axis=0)",
        "return np.stack((a, n), 1), np.vstack((A, a)), np.hstack((A, A)), np.append(a, 2), np.tril(A), np.triu(A, 2)",
        "return np.pad(A, 2), np.pad(A, ((0, 9), (1, 2)), 'reflect'), np.pad(n, (1, 0), 'edge'), np.pad(a, 9, 'wrap')",
        "return A.cumsum(1), np.cumprod(n), np.cumsum(A > 0), A.std(1, keepdims=True), np.ptp(A, 0), np.unique(A)",
        "return np.interp(A, np.unique(n), a[:6]), np.interp(2.5, np.arange(7), n), np.sort(A, None)",
        "return np.round(n), np.round(a / 3, 2), np.round(n[0]), np.bincount([1, 2]), np.append(list(n), n)",
        "return A[a[:4] > 0].sum(axis=0)",
        "c = list(n); c.sort(); c.reverse(); d = [1.5] * len(c); d[1] = 0; return np.array(c), np.array(d)",
    ],
)
def test_against_numpy(rng, body):
    a, A = (np.float64(rng.integers(-8, 8, shape)) + 0.5 for shape in (7, (4, 7)))
    as_numpy_does(f"def f(a, A, n):\n    {body}", a, A, np.int32([3, 1, 4, 1, 5, 0, 2]), rtol=1e-12)


def test_sorting_at_every_length(rng):
    kernel = ks.parse("def f(a):\n    return np.sort(a), np.argsort(a), np.median(a)")
    for length in [*range(1, 70), 1000, 100_000]:
        a = rng.integers(0, rng.choice([1, 9, 1 << 20]), length).astype(np.float32)
        for keys in (a, np.sort(a), np.where(rng.random(length) < 0.1, np.nan, a)):
            assert_same(kernel(keys), (np.sort(keys), np.argsort(keys, kind="stable"), np.median(keys)))


def test_a_captured_list_picks_rows_and_a_tuple_picks_a_cell():
    kernel = ks.parse("def f(A):\n    return A[rows], A[cell]", {"rows": [1, 0], "cell": (1, 0)})
    assert_same(run(kernel, np.arange(4).reshape(2, 2)), (np.array([[2, 3], [0, 1]]), np.int64(2)))
