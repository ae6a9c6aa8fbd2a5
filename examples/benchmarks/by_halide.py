"""Hand schedules for Halide. Its first index is the one that changes fastest, so a matrix is `A[column, row]`."""

import functools

import halide as hl
import numpy as np

TARGET = hl.get_host_target()
LANES = TARGET.natural_vector_size(hl.Float(32))


def _inputs(count, rank):
    return [hl.ImageParam(hl.Float(32), rank) for _ in range(count)]


def add(parallel=False):
    (a, b), x, out = _inputs(2, 1), hl.Var(), hl.Func()
    out[x] = a[x] + b[x]
    out.vectorize(x, LANES, hl.TailStrategy.GuardWithIf)
    if parallel:
        out.parallel(x)
    return out.compile_to_callable([a, b], TARGET)


def matmul():
    """Register tiles of six rows and two vectors, over packed panels of B."""
    A, B = _inputs(2, 2)
    x, y, xo, yo, xi, yi = (hl.Var() for _ in range(6))
    panel, tile, out = hl.Func(), hl.Func(), hl.Func()
    k = hl.RDom([(0, A.dim(0).extent())])
    panel[x, y] = B[x, y]
    tile[x, y] = 0.0
    tile[x, y] += A[k.x, y] * panel[x, k.x]
    out[x, y] = tile[x, y]
    out.tile(x, y, xo, yo, xi, yi, 2 * LANES, 6).reorder(xi, yi, yo, xo).vectorize(xi).unroll(yi).parallel(xo)
    panel.compute_at(out, xo).vectorize(x)
    tile.compute_at(out, yo).vectorize(x).unroll(y)
    tile.update().reorder(x, y, k.x).vectorize(x).unroll(y).unroll(k.x, 2)
    return out.compile_to_callable([A, B], TARGET)


def blur(sliding):
    """Strips of 32 rows in parallel, with the first stage in a sliding window or recomputed for each tile."""
    (image,) = _inputs(1, 2)
    x, y, xi, yi = (hl.Var() for _ in range(4))
    rows, out, third = hl.Func(), hl.Func(), hl.f32(float(np.float32(1 / 3)))
    rows[x, y] = (image[x, y] + image[x + 1, y] + image[x + 2, y]) * third
    out[x, y] = (rows[x, y] + rows[x, y + 1] + rows[x, y + 2]) * third
    if sliding:
        out.split(y, y, yi, 32).parallel(y).vectorize(x, 2 * LANES)
        rows.store_at(out, y).compute_at(out, yi).vectorize(x, 2 * LANES)
    else:
        out.tile(x, y, xi, yi, 256, 32).parallel(y).vectorize(xi, LANES)
        rows.compute_at(out, x).vectorize(x, LANES)
    return out.compile_to_callable([image], TARGET)


def prepare(name, arguments):
    """Pairs of a call and its output."""
    functions = [matmul()] if name == "matmul" else [blur(True), blur(False)] if name == "blur" else []
    for function in functions:
        output = np.empty_like(arguments[-1])
        yield functools.partial(function, *map(hl.Buffer, (*arguments[:-1], output))), output
