"""Elementwise chains and broadcasts."""

import numpy as np

import kscript as ks
from suite.case import case

B, C, M, N = ks.sizes("B C M N")


@case(
    sizes={"N": 1_000_000}, numpy=lambda a, b, out: np.add(a, b, out), torch=lambda t, a, b, out: t.add(a, b, out=out)
)
@ks.kernel
def add(a: ks.float32[N], b: ks.float32[N], out: ks.float32[N]):
    for i in range(N):
        out[i] = a[i] + b[i]


@case(
    sizes={"N": 1_000_000},
    numpy=lambda a, b, out: np.greater(a * b - 4.1 * a, 2.5 * b, out),
    torch=lambda t, a, b, out: t.gt(a * b - 4.1 * a, 2.5 * b, out=out),
)
@ks.kernel
def compare(a: ks.float64[N], b: ks.float64[N], out: ks.bool_[N]):
    for i in range(N):
        out[i] = a[i] * b[i] - 4.1 * a[i] > 2.5 * b[i]


@case(
    sizes={"M": 1024, "N": 1024},
    numpy=lambda x, bias, out: np.maximum(np.add(x, bias, out), 0, out=out),
    torch=lambda t, x, bias, out: t.add(x, bias, out=out).relu_(),
)
@ks.kernel
def bias_relu(x: ks.float32[M, N], bias: ks.float32[N], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        out[i, j] = max(x[i, j] + bias[j], 0.0)


@case(
    sizes={"N": 1_000_000},
    numpy=lambda gate, x, out: np.divide(gate * x, 1 + np.exp(-gate), out),
    torch=lambda t, gate, x, out: t.mul(t.nn.functional.silu(gate), x, out=out),
)
@ks.kernel
def swiglu(gate: ks.float32[N], x: ks.float32[N], out: ks.float32[N]):
    for i in range(N):
        out[i] = gate[i] * x[i] / (1.0 + ks.exp(-gate[i]))


@case(
    sizes={"B": 8, "C": 64, "N": 3136},
    numpy=lambda x, mean, variance: (x - mean[:, None]) * (1 / np.sqrt(variance + 1e-5))[:, None],
    torch=lambda t, x, mean, variance: t.nn.functional.batch_norm(x, mean, variance),
    data=lambda rng, C, **sizes: {"variance": rng.uniform(0.5, 2, C)},
)
@ks.kernel
def batch_norm(x: ks.float32[B, C, N], mean: ks.float32[C], variance: ks.float32[C], out: ks.float32[B, C, N]):
    for b, c in ks.grid(B, C):
        scale = 1.0 / ks.sqrt(variance[c] + 1e-5)
        for i in range(N):
            out[b, c, i] = (x[b, c, i] - mean[c]) * scale


def _gray(pixels):
    return (77 * pixels[..., 0] + 150 * pixels[..., 1] + 29 * pixels[..., 2]) >> 8


@case(
    sizes={"M": 1080, "N": 1920},
    numpy=lambda rgb, out: np.copyto(out, _gray(rgb.astype(np.uint16)), "unsafe"),
    torch=lambda t, rgb, out: out.copy_(_gray(rgb.int())),
)
@ks.kernel
def grayscale(rgb: ks.uint8[M, N, 3], out: ks.uint8[M, N]):
    for y, x in ks.grid(M, N):
        out[y, x] = (77 * ks.int32(rgb[y, x, 0]) + 150 * ks.int32(rgb[y, x, 1]) + 29 * ks.int32(rgb[y, x, 2])) >> 8


def _haversine(xp, latitude, longitude, out):
    h = xp.sin((latitude - 0.7) * 0.5) ** 2 + 0.76 * xp.cos(latitude) * xp.sin(longitude * 0.5) ** 2
    xp.asin(xp.sqrt(h), out=out)


@case(
    sizes={"N": 500_000},
    numpy=lambda latitude, longitude, out: _haversine(np, latitude, longitude, out),
    torch=_haversine,
    work=lambda N: 1000 * N,
)
@ks.kernel
def haversine(latitude: ks.float64[N], longitude: ks.float64[N], out: ks.float64[N]):
    for i in range(N):
        h = ks.sin((latitude[i] - 0.7) * 0.5) ** 2 + 0.76 * ks.cos(latitude[i]) * ks.sin(longitude[i] * 0.5) ** 2
        out[i] = ks.asin(ks.sqrt(h))


@case(
    sizes={"M": 1024, "N": 1024},
    numpy=lambda u, v, out: np.outer(u, v, out),
    torch=lambda t, u, v, out: t.outer(u, v, out=out),
)
@ks.kernel
def outer(u: ks.float64[M], v: ks.float64[N], out: ks.float64[M, N]):
    for i, j in ks.grid(M, N):
        out[i, j] = u[i] * v[j]
