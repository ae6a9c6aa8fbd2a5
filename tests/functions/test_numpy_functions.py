"""Each traced numpy function gives numpy's values, types and shapes."""

import inspect

import numpy as np
import pytest

import kscript as ks

_rng = np.random.default_rng(0)
ARRAYS = {
    "a": _rng.standard_normal((5, 7)).astype(np.float32),
    "b": _rng.standard_normal((5, 7)).astype(np.float32),
    "c": _rng.standard_normal((2, 3, 4)),
    "v": _rng.standard_normal(7),
    "h": _rng.standard_normal((5, 7)).astype(np.float16),
    "i": _rng.integers(-9, 9, (5, 7), dtype=np.int32),
    "u": _rng.integers(0, 256, (5, 7), dtype=np.uint8),
    "m": _rng.random((5, 7)) < 0.5,
    "k": np.array([3, -1, 0, 3]),
    "s": np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-30, 1e30, np.inf, -np.inf, np.nan], np.float32),
    "e": np.zeros((0, 3), np.float32),
}


def stencil(a):
    out = np.zeros(a.shape, a.dtype)
    out[1:-1, ::2] = a[:-2, ::2] + a[2:, ::2]
    out[0] += 1
    out.T[-1] = 7
    return out


def in_place(a, i):
    y = a + 1
    row = y[1]
    y *= 2
    y[y > 2] = 0
    np.add(y, i, out=y)
    total = a.sum()
    kept = total
    total += 1
    return y, row, total, kept


def scattered(a, k):
    y = a.copy()
    y[k] = a[:4] * 2
    y[[0, 1], [2, 2]] = 9
    return y


def newton(v):
    x = abs(v) + 1
    for _ in range(30):
        x = 0.5 * (x + abs(v) / x)
    return x


def diffusion(v):
    for _ in range(6):
        v = np.pad(0.25 * v[:-2] + 0.5 * v[1:-1] + 0.25 * v[2:], 1, "edge")
    return v


def softmax(a):
    e = np.exp(a - a.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


CASES = {
    "operators": lambda a, b: (a * b - 4.1 * a > 2.5 * b, -a / b, a // b, a % b, a**2, abs(a) ** 0.5, 2**a),
    "integers": lambda i, u: (i // 4, i % -3, i / 2, u + u, u * i, ~u, u >> 2, i**2, u < 300, u > -1, i & 6),
    "promotion": lambda a, v, h, u, m: (a + v, h * 2, h + u, u + 1.5, m + m, m * 2, np.sqrt(u), a + np.float64(1)),
    "math": lambda s: (np.exp(s), np.log(s), np.tanh(s), np.arctan(s), np.floor(s), np.rint(s), np.sign(s)),
    "derived math": lambda s: (np.arcsinh(s), np.arccosh(s), np.arctanh(s), np.cbrt(s), np.signbit(s), np.degrees(s)),
    "two floats": lambda s: [f(s, s[:, None]) for f in (np.hypot, np.logaddexp, np.fmax, np.fmod, np.heaviside)],
    "integer fmod": lambda i: (np.fmod(i, 4), np.fmod(i, -4), np.floor(i), np.isnan(i), divmod(i, 3)),
    "choices": lambda a, i, m: (np.where(m, a, 0), np.where(i, 1, 2.5), np.clip(a, -1, 0.5), i.clip(0), a.round(1)),
    "specials": lambda s: (np.nan_to_num(s), np.isfinite(s), np.isclose(s, 1), np.maximum(s, 0), np.nanmax(s)),
    "casts": lambda a, i: (a.astype(np.int16), i.astype(bool), a.astype("float16"), np.asarray(i, float)),
    "language functions": lambda a, i: (ks.erf(a), ks.sigmoid(a), ks.max(a, 0, i), ks.exp(i)),
    "sums": lambda a, u, m, c: (a.sum(), u.sum(0), m.sum(1, keepdims=True), c.sum((0, 2)), c.prod(-1)),
    "half sums": lambda h: (h.sum(1), h.mean(), h @ h.T),
    "extremes": lambda a, u, m, s: (a.max(0), u.min(), m.any(1), m.all(0), s.max(), np.ptp(a, 1)),
    "statistics": lambda a, i: (a.mean(0), i.mean(), a.var(1, ddof=1), i.std(), np.linalg.norm(a, axis=1)),
    "argmax": lambda a, u, m, s: (a.argmax(), u.argmin(0), m.argmax(1, keepdims=True), s.argmax()),
    "running": lambda a, u, c: (a.cumsum(), u.cumsum(0), c.cumprod(1), np.maximum.accumulate(a, 1)),
    "empty": lambda e: (e + 1, e.sum(0), e.sum(1), e.T @ e, e.reshape(3, 0), np.concatenate([e, e])),
    "matmul": lambda a, v, c, i, m: (a @ v, a @ a.T + 1, v @ v, c @ c.mT, i @ i.T, m @ m.T, np.dot(c, c.mT)),
    "einsum": lambda a, c: (np.einsum("ij,kj,kl", a, a, a), np.einsum("...jk->...j", c), np.einsum("ii", a[:, :5])),
    "products": lambda a, v: (np.outer(v, v), np.tensordot(a, a, (0, 0)), np.convolve(v, [1, 2, 1], "same")),
    "reshapes": lambda c: (c.reshape(-1), c.T.reshape(4, -1), (c + 1).reshape(6, 2, 2) * 2, c[:, :1].squeeze(1)),
    "axes": lambda c: (c.transpose(1, 2, 0), np.moveaxis(c, 0, -1), np.expand_dims(c, (0, 2)), np.flip(c, 1)),
    "slices": lambda a: (a[1:, ::-2], a[-1], a[..., None, 2], a[3:1], a[1, 2], a[:100, -3:], np.diff(a, 2)),
    "gathers": lambda a, c, k: (a[k], a[:, k] * 2, a[k, k], c[0, :, k], a[[1, 2]], a[a[:, 0].argmax()]),
    "takes": lambda a, k, u: (np.take(a, k * 9, mode="clip"), np.take_along_axis(a, u % 7, 1), a[np.arange(5) > 2]),
    "joins": lambda a, i, v: (np.concatenate([a, i, a], 1), np.stack([v, -v], 1), np.vstack([a, v]), np.split(a, 5)[1]),
    "repeats": lambda a: (np.tile(a, (2, 1, 2)), a.repeat(2, 0), np.roll(a, (1, -9), (0, 1)), np.triu(a, 1)),
    "pads": lambda a: [
        np.pad(a, ((1, 2), (9, 0)), mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    ],
    "pad values": lambda v: (np.pad(v, 2, constant_values=(1, 2)), np.pad(v, (0, 3), "reflect"), np.diag(v, 1)),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a, (2, 3)).max((2, 3)),
    "blocks": lambda a, v: (
        np.rot90(a, 3),
        np.kron(v[:2], a),
        np.dstack([a, a]),
        np.hsplit(a, [2])[1],
        a.sum().max(0).repeat(2, 0),
    ),
    "geometry": lambda c, v: (np.cross(c, c[::-1], axis=1), np.trapezoid(c, v[:3], axis=1), v * np.array_equal(v, v)),
    "spreads": lambda a, s: (np.cov(a), np.corrcoef(a[0], a[1]), np.nanstd(s[[0, 2, 5, -1]], ddof=1)),
    "scaled products": lambda a, v: (-a @ v, v @ (a * a).T),
    "sizes": lambda a: (a / a.shape[1], a * np.arange(a.shape[1]), a / np.sqrt(a.size), a[: a.shape[0] // 2], a.size),
    "constants": lambda a: (np.ones(3), a + np.linalg.inv(np.ones((7, 7)) + np.eye(7))[0], a, a, None, 3),
    "containers": lambda a: {"both": [a + 1, (a - 1,)], "array": np.array([a.min(), a.max()])},
    **{function.__name__: function for function in (stencil, in_place, scattered, newton, diffusion, softmax)},
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, (np.ndarray, np.generic)) and expected.dtype.kind == "f":
        tolerance = 30 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_matches_numpy(name):
    arrays = [ARRAYS[parameter] for parameter in inspect.signature(CASES[name]).parameters]
    with np.errstate(all="ignore"):
        expected = CASES[name](*arrays)
    assert_same(ks.function(CASES[name])(*arrays), expected)
