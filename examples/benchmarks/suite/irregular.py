"""Indices and bounds that come from data, recurrences and `while` loops."""

import numpy as np

import kscript as ks
from suite.case import case

D, E, M, N = ks.sizes("D E M N")
ESCAPE_STEPS = 50


@case(
    sizes={"M": 100_000, "N": 1_000_000},
    numpy=lambda x, index, out: np.take(x, index, out=out, mode="wrap"),
    torch=lambda t, x, index, out: t.index_select(x, 0, index, out=out),
    data=lambda rng, M, N: {"index": rng.integers(0, M, N)},
)
@ks.kernel
def gather(x: ks.float32[M], index: ks.int64[N], out: ks.float32[N]):
    for i in range(N):
        out[i] = x[index[i]]


@case(
    sizes={"M": 10_000, "D": 64, "N": 1024, "E": 16},
    work=lambda M, D, N, E: N * E * D,
    most_work=5e7,
    numpy=lambda table, index: table[index].sum(1),
    torch=lambda t, table, index: t.nn.functional.embedding_bag(index, table, mode="sum"),
    data=lambda rng, M, D, N, E: {"index": rng.integers(0, M, (N, E))},
)
@ks.kernel
def embedding_bag(table: ks.float32[M, D], index: ks.int64[N, E], out: ks.float32[N, D]):
    for i in range(N):
        for d in range(D):
            out[i, d] = 0.0
        for e, d in ks.grid(E, D):
            out[i, d] += table[index[i, e], d]


def _sparse_rows(rng, M, N, E):
    starts = np.concatenate([[0], np.sort(rng.integers(0, E, M - 1)), [E]])
    return {"starts": starts, "columns": rng.integers(0, N, E)}


def _numpy_csr(starts, columns, values, x, y):
    running = np.concatenate([[0], np.cumsum(values * x[columns])])[starts]
    np.subtract(running[1:], running[:-1], y)


def _torch_csr(t, starts, columns, values, x, y):
    t.mv(t.sparse_csr_tensor(starts, columns, values, (len(y), len(x)), check_invariants=False), x, out=y)


@case(sizes={"M": 50_000, "N": 50_000, "E": 1_000_000}, numpy=_numpy_csr, torch=_torch_csr, data=_sparse_rows)
@ks.kernel
def csr_matvec(
    starts: ks.int32[M + 1], columns: ks.int32[E], values: ks.float64[E], x: ks.float64[N], y: ks.float64[M]
):
    for i in range(M):
        acc = 0.0
        for e in range(starts[i], starts[i + 1]):
            acc += values[e] * x[columns[e]]
        y[i] = acc


@case(
    sizes={"N": 4_000_000},
    numpy=lambda pixels: np.bincount(pixels, minlength=256),
    torch=lambda t, pixels: t.bincount(pixels, minlength=256),
    serial=True,
)
@ks.kernel
def histogram(pixels: ks.uint8[N], counts: ks.int64[256]):
    for level in range(256):
        counts[level] = 0
    for i in range(N):
        counts[pixels[i]] += 1


@case(
    sizes={"M": 1024, "N": 1024},
    numpy=lambda x, out: np.cumsum(x, 1, out=out),
    torch=lambda t, x, out: t.cumsum(x, 1, out=out),
)
@ks.kernel
def running_sums(x: ks.float32[M, N], out: ks.float32[M, N]):
    for i in range(M):
        acc = 0.0
        for j in range(N):
            acc += x[i, j]
            out[i, j] = acc


def _escape_times(xp, real, imaginary, out):
    x = y = xp.zeros(out.shape, dtype=real.dtype)
    inside = x == 0
    out[...] = 0
    for _ in range(ESCAPE_STEPS):
        inside = inside & (x * x + y * y <= 4)
        out += inside
        x, y = xp.where(inside, x * x - y * y + real, 0), xp.where(inside, 2 * x * y + imaginary[:, None], 0)


@case(
    sizes={"M": 256, "N": 256},
    work=lambda M, N: 10 * ESCAPE_STEPS * M * N,
    most_work=1e8,
    numpy=lambda real, imaginary, out: _escape_times(np, real, imaginary, out),
    torch=_escape_times,
    data=lambda rng, M, N: {"real": np.linspace(-1.9, 0.6, N), "imaginary": np.linspace(-1.1, 1.2, M)},
)
@ks.kernel
def mandelbrot(real: ks.float64[N], imaginary: ks.float64[M], out: ks.int32[M, N]):
    for i, j in ks.grid(M, N):
        x = 0.0
        y = 0.0
        steps = 0
        while steps < ESCAPE_STEPS and x * x + y * y <= 4.0:
            x, y = x * x - y * y + real[j], 2.0 * x * y + imaginary[i]
            steps += 1
        out[i, j] = steps


def _potentials(xp, position, mass, out):
    x, y, z = (axis[:, None] - axis for axis in position)
    xp.matmul(1 / xp.sqrt(x * x + y * y + z * z + 0.01), mass, out=out)


@case(
    sizes={"N": 2048},
    work=lambda N: 12 * N * N,
    most_work=2e8,
    numpy=lambda position, mass, out: _potentials(np, position, mass, out),
    torch=_potentials,
)
@ks.kernel
def potentials(position: ks.float32[3, N], mass: ks.float32[N], out: ks.float32[N]):
    for i in range(N):
        acc = 0.0
        for j in range(N):
            x = position[0, i] - position[0, j]
            y = position[1, i] - position[1, j]
            z = position[2, i] - position[2, j]
            acc += mass[j] / ks.sqrt(x * x + y * y + z * z + 0.01)
        out[i] = acc
