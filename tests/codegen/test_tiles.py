"""Register tiles and their tails, fused loops, transposes, windows and where temporaries live."""

import itertools
import re

import numpy as np
import pytest

import kscript as ks
from codegen.fences import K, M, N, agrees, parse

MACHINES = ["host", "avx512", "sse2", "neon"]


def grid(**sizes):
    return [dict(zip(sizes, values, strict=True)) for values in itertools.product(*sizes.values())]


@ks.kernel
def matmul(A: ks.float32[M, K], B: ks.float32[K, N], C: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        C[i, j] = 0.0
        for k in range(K):
            C[i, j] += A[i, k] * B[k, j]


def tiled(rows, columns, cached, kernel=matmul):
    sch = ks.Schedule(kernel)
    i, j, k = sch.get_loops("C")
    io, ii = sch.split(i, rows)
    jo, ji = sch.split(j, columns)
    sch.reorder(jo, io, k, ii, ji)
    if cached:
        sch.reverse_compute_at(sch.cache_write("C", "C", "local"), io)
        sch.compute_at(sch.cache_read("C", "B", "local"), jo)
    sch.parallel(jo)
    sch.unroll(ii)
    sch.vectorize(ji)
    return sch


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    ("machine", "rows", "columns"), [*((name, 6, 16) for name in MACHINES), ("host", 4, 24), ("host", 10, 5)]
)
def test_matmul_tails(like, machine, rows, columns, cached):
    like(machine)
    agrees(tiled(rows, columns, cached), grid(M=(1, 5, 12, 23), N=(1, 15, 48, 53), K=(0, 1, 9)), np.matmul)


@pytest.mark.parametrize("cached", [True, False])
def test_a_tile_stays_in_registers(cached):
    text = tiled(6, 16, cached).build().source("llvm")
    assert "fmuladd.v16f32" in text
    assert not re.search(r"alloca \[\d+ x float\]", text)


def test_tails_of_constant_sizes():
    agrees(tiled(6, 16, True, matmul.specialize(M=13, N=37, K=5)), [{}], np.matmul)


def test_an_unrolled_reduction_has_a_tail():
    sch = ks.Schedule(matmul)
    i, j, k = sch.get_loops("C")
    jo, ji = sch.split(j, 8)
    ko, ki = sch.split(k, 4)
    sch.reorder(i, jo, ko, ki, ji)
    sch.unroll(ki)
    sch.vectorize(ji)
    agrees(sch, grid(M=(2,), N=(3, 8, 21), K=(0, 3, 4, 11)), np.matmul)


@pytest.mark.parametrize("vectorized", ["j_i", "f"])
def test_padded_convolution(vectorized):
    @ks.kernel
    def convolve(x: ks.float32[M, N], w: ks.float32[3, K, 8], out: ks.float32[8, M, N]):
        for i, j, f in ks.grid(M, N, 8):
            out[f, i, j] = 0.0
            for r, s in ks.grid(3, K):
                out[f, i, j] += (x[i + r - 1, j + s - 1] if 0 <= i + r - 1 < M and 0 <= j + s - 1 < N else 0.0) * w[
                    r, s, f
                ]

    sch = ks.Schedule(convolve)
    _, j, f, r, s = sch.get_loops("out")
    jo, ji = sch.split(j, 4 if vectorized == "f" else 8)
    outer, inner = (ji, f) if vectorized == "f" else (f, ji)
    sch.reorder(jo, r, s, outer, inner)
    sch.reverse_compute_at(sch.cache_write("out", "out", "local"), jo)
    sch.unroll(outer)
    sch.vectorize(inner)
    agrees(sch, grid(M=(1, 3), N=(1, 7, 26), K=(1, 3)))


def test_an_update_that_never_runs_touches_nothing():
    @ks.kernel
    def shifted(x: ks.float32[N, N], out: ks.float32[N]):
        for i in ks.parallel(N):
            for k in range(N):
                if k < i and x[i, k] > 0:
                    out[i - 1] += x[i, k]

    agrees(shifted, [{"N": 1}, {"N": 2}, {"N": 21}])


@pytest.mark.parametrize(
    ("machine", "dtype", "rows", "columns"),
    [
        *((name, "float32", 16, 16) for name in MACHINES),
        *(("host", dtype, 16, 16) for dtype in ("uint8", "int16", "float64")),
        ("host", "float32", 6, 12),
    ],
)
def test_transposed_tiles(like, machine, dtype, rows, columns):
    like(machine)
    sch = ks.Schedule(
        parse(f"""
def transpose(x: ks.{dtype}[N, M], out: ks.{dtype}[M, N]):
    for i, j in ks.grid(M, N):
        out[i, j] = x[j, i] + 1
""")
    )
    _, _, ii, ji = sch.tile("i", "j", rows, columns)
    if rows < columns:  # The vectors then run along the rows of `x`, and it is the results that are turned.
        sch.reorder(ji, ii)
        ii, ji = ji, ii
    sch.unroll(ii)
    sch.vectorize(ji)
    compiled = agrees(sch, grid(M=(3, 16, 37), N=(1, 32, 35)), lambda x, out: np.add(x.T, 1, out=out))
    assert "square" in compiled.source("lowered")


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("factor", [8, 512])
def test_fused_loops_need_no_division_for_each_element(broadcast, factor):
    sch = ks.Schedule(
        parse(f"""
def add(x: ks.float32[K, M, N], bias: ks.float32[N], out: ks.float32[K, M, N]):
    for k, i, j in ks.grid(K, M, N):
        out[k, i, j] = x[k, i, j] + {"bias[j]" if broadcast else 1}
""")
    )
    outer, inner = sch.split(sch.fuse("k", "i", "j"), factor)
    sch.parallel(outer)
    sch.vectorize(inner)
    text = agrees(sch, grid(K=(0, 2), M=(1, 7), N=(0, 1, 5, 45))).source("llvm")
    assert not re.search("div <" if broadcast else "[su]div", text)


def test_nested_parallel_loops_run_as_one():
    @ks.kernel
    def scan(x: ks.int32[K, M, N]):
        for k in ks.parallel(K):
            for i in ks.parallel(1, M):
                for j in range(1, N):
                    x[k, i, j] += x[k, i, j - 1] + k - i

    assert agrees(scan, grid(K=(0, 3), M=(0, 1, 4), N=(5,))).source("lowered").count("ks.parallel") == 1


@pytest.mark.parametrize(
    ("step", "new_rows"), [(1, "range(ks.min(i_1_i, 1) * 2, 3)"), (2, "range(ks.min(i_1_i, 1), 3)")]
)
def test_a_sliding_window_computes_only_new_rows(step, new_rows):
    sch = ks.Schedule(
        parse(
            """
def blur(x: ks.int32[STEP * M + 2, N + 1], out: ks.int32[M, N]):
    rows = ks.alloc_buffer((STEP * M + 2, N), "int32")
    for i, j in ks.grid(STEP * M + 2, N):
        rows[i, j] = 0
        for k in range(2):
            rows[i, j] += x[i, j + k]
    for i, j in ks.grid(M, N):
        out[i, j] = rows[STEP * i, j] + 2 * rows[STEP * i + 1, j] + 5 * rows[STEP * i + 2, j]
""",
            STEP=step,
        )
    )
    strip, line = sch.split(sch.get_loops("out")[0], 5)
    sch.compute_at("rows", line)
    sch.store_at("rows", strip)
    sch.parallel(strip)
    assert new_rows in agrees(sch, grid(M=(1, 5, 13), N=(1, 19))).source("lowered")


def test_a_window_does_not_slide_over_cells_that_the_loop_changes():
    @ks.kernel(auto=False)
    def f(x: ks.int32[M, N + 2], out: ks.int32[M, N]):
        window = ks.alloc_buffer((M, N + 2), "int32")
        for row in range(M):
            ks.store_at(window)
            for i in range(N):
                with ks.block("x"):
                    r, v = ks.axis.remap("SS", [row, i])
                    x[r, v + 1] += 1
                for k in range(3):
                    with ks.block("window"):
                        r = ks.axis.remap("S", [row])
                        v = ks.axis.spatial(N + 2, i + k)
                        window[r, v] = x[r, v]
                with ks.block("out"):
                    r, v = ks.axis.remap("SS", [row, i])
                    out[r, v] = window[r, v] + window[r, v + 1] + window[r, v + 2]

    agrees(f, grid(M=(2,), N=(1, 19)))


def test_a_large_local_temporary_is_not_on_the_stack():
    @ks.kernel
    def reverse(x: ks.float32[M, 8 << 20]):
        for i in ks.parallel(M):
            row = ks.alloc_buffer((8 << 20,), "float32", scope="local")
            for j in range(8 << 20):
                row[j] = x[i, j]
            for j in range(8 << 20):
                x[i, j] = row[(8 << 20) - 1 - j]

    x = np.arange(8 << 20, dtype=np.float32)[None]
    ks.Schedule(reverse).build()(x)
    np.testing.assert_array_equal(x[0, ::-1], np.arange(8 << 20))


def test_a_temporary_whose_size_is_data():
    @ks.kernel
    def ragged(counts: ks.int64[N], out: ks.int64[N]):
        for i in range(N):
            squares = np.zeros((abs(counts[i]) + 1, 2), np.int64)
            for k in range(abs(counts[i]) + 1):
                squares[k, 1] = k * k
            out[i] = squares[-1, 1] + squares[0, 0]

    agrees(ragged, [{"N": 9}])
