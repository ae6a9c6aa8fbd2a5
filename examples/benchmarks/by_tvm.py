"""Hand schedules for TVM, built for exact sizes."""

import functools

import numpy as np
import tvm
from tvm import te, topi

TARGET = tvm.target.Target({"kind": "llvm", "mcpu": str(tvm.get_global_func("target.llvm_get_system_cpu")())})
LANES = 16 if tvm.target.codegen.target_has_features("avx512f", TARGET) else 8


def build(schedule):
    return tvm.compile(schedule.mod, target=TARGET).jit()["main"]


def add(parallel=False):
    n = te.var("n")
    a, b = te.placeholder((n,), name="a"), te.placeholder((n,), name="b")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, b, te.compute((n,), lambda i: a[i] + b[i], name="out")]))
    if parallel:
        sch.parallel(*sch.get_loops(sch.get_sblock("out")))
    return sch


def matmul(m, k, n, rows=4):
    """Register tiles over packed panels of B. TVM keeps a tile in registers only where it divides the sizes."""
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), "r")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")
    sch = tvm.s_tir.Schedule(te.create_prim_func([A, B, C]))
    block = sch.get_sblock("C")
    tile, panel = sch.cache_write(block, 0, "local"), sch.cache_read(block, 1, "global")
    i, j, r = sch.get_loops(block)
    io, ii = sch.split(i, [None, rows])
    jo, ji = sch.split(j, [None, 2 * LANES])
    sch.reorder(jo, io, r, ii, ji)
    sch.reverse_compute_at(tile, io)
    sch.compute_at(panel, jo)
    sch.parallel(jo)
    sch.unroll(ii)
    for loop in (ji, sch.get_loops(tile)[-1], sch.get_loops(panel)[-1]):
        sch.vectorize(loop)
    sch.unroll(sch.get_loops(tile)[-2])
    sch.decompose_reduction(block, r)
    return sch


def softmax(m, n):
    """A row at a time, with TVM's polynomial `exp` and both reductions in vectors."""
    x = te.placeholder((m, n), name="x")
    r, s = te.reduce_axis((0, n), "r"), te.reduce_axis((0, n), "s")
    top = te.compute((m,), lambda i: te.max(x[i, r], axis=r), name="top")
    e = topi.fast_exp(te.compute((m, n), lambda i, j: x[i, j] - top[i], name="shifted"))
    total = te.compute((m,), lambda i: te.sum(e[i, s], axis=s), name="total")
    out = te.compute((m, n), lambda i, j: e[i, j] / total[i], name="out")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, out]))
    sch.compute_inline(sch.get_sblock("shifted"))
    for name in ("top", "total"):
        sch.rfactor(sch.split(sch.get_loops(sch.get_sblock(name))[1], [None, LANES])[1], 1)
    row = sch.get_loops(sch.get_sblock("out"))[0]
    for name in ("total", "total_rf", e.name, "top", "top_rf"):
        sch.compute_at(sch.get_sblock(name), row)
    for name in (e.name, "out"):
        sch.vectorize(sch.split(sch.get_loops(sch.get_sblock(name))[-1], [None, LANES])[1])
    sch.parallel(row)
    for block in map(sch.get_sblock, ("top_rf", "total_rf")):
        _, lane, step = sch.get_loops(block)
        sch.reorder(step, lane)
        sch.vectorize(lane)
        sch.decompose_reduction(block, step)
    return sch


def prepared(schedule, *arrays):
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    return functools.partial(build(schedule), *tensors), np.from_dlpack(tensors[-1])


def prepare(name, arguments):
    """Pairs of a call and its output. The matrices are padded to whole tiles beforehand, which is not timed."""
    if name == "softmax" and arguments[0].shape[1] % LANES == 0:
        yield prepared(softmax(*arguments[0].shape), *arguments)
    if name == "matmul":
        A, B, C = arguments
        for rows in (4, 6):
            below, right = (0, -len(C) % rows), (0, -C.shape[1] % (2 * LANES))
            padded = np.pad(A, (below, (0, 0))), np.pad(B, ((0, 0), right)), np.pad(C, (below, right))
            call, output = prepared(matmul(*padded[0].shape, padded[1].shape[1], rows), *padded)
            yield call, output[: C.shape[0], : C.shape[1]]
