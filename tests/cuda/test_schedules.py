"""Schedules by hand: the lessons, tensor cores, what is refused, and what the simulator says of a wrong launch."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import kscript as ks
from cuda.kernels import add, half_matmul, matmul, row_sums
from kscript.lower.gpu import pipeline
from language.support import parse

LESSONS = sorted((Path(__file__).parents[2] / "examples/lessons/cuda").glob("*.py"))


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_a_lesson_runs(lesson, target, monkeypatch, capsys):
    if "tensor" in lesson.stem and ks.Target(target).capability < 80:
        pytest.skip("this GPU is too old for mma")
    monkeypatch.setattr("sys.argv", [lesson.name, target])
    runpy.run_path(str(lesson), run_name="__main__")
    assert f"right on {target}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arch", "dtype", "transposed", "shape"),
    [
        ("sm_80", "float16", "", (1100, 40, 72)),  # more than one band of tiles
        ("sm_80", "bfloat16", "AB", (33, 50, 71)),
        ("sm_90a", "bfloat16", "", (130, 328, 72)),
        ("sm_90a", "float16", "AB", (72, 136, 80)),
        ("sm_90a", "bfloat16", "B", (65, 77, 31)),
        ("sm_90a", "float16", "", (24, 56, 40)),
    ],
)
def test_products_on_tensor_cores(arch, dtype, transposed, shape, target, rng):
    machine, kernel, (m, k, n) = ks.Target(target, arch=arch), half_matmul(dtype, transposed), shape
    if not machine.runs_here:
        pytest.skip(f"this GPU cannot run code for {arch}")
    a, b = (rng.integers(-3, 4, each).astype(dtype) for each in ((m, k), (k, n)))
    c = np.full((m, n), np.nan, np.float32)
    kernel = kernel.specialize(M=m, N=n, K=k) if m < 64 else kernel
    ks.build(kernel, machine)(a.T.copy() if "A" in transposed else a, b.T.copy() if "B" in transposed else b, c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))


@pytest.mark.parametrize("threads", [7, 32, 48, 1024])
def test_threads_share_a_reduction(threads, target, rng):
    sch = ks.Schedule(row_sums)
    i, j = sch.get_loops("sums")
    sch.bind(i, "blockIdx.x")
    sch.bind(sch.split(j, threads)[1], "threadIdx.x")
    x, sums = rng.integers(-9, 9, (3, 1100)).astype(np.float32), np.empty(3, np.float32)
    sch.build(target)(x, sums)
    np.testing.assert_array_equal(sums, x.sum(1))


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float16", "float32", "float64"])
def test_atomics_count_exactly(dtype, target, rng):
    sch = ks.Schedule(
        parse(f"def f(at: ks.int32[N], h: ks.{dtype}[7]):\n    for i in range(N):\n        h[at[i]] += 1")
    )
    block, thread = sch.split("i", 64)
    with pytest.raises(ks.ScheduleError, match="cannot bind"):
        sch.bind(thread, "threadIdx.x")
    sch.atomic("h")
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    at, counts = rng.integers(0, 7, 300, np.int32), np.zeros(7, dtype)
    sch.build(target)(at, counts)
    np.testing.assert_array_equal(counts, np.bincount(at))


def test_an_atomic_on_a_byte_does_not_race_with_stores_to_its_neighbours(target, rng):
    text = "def f(x: ks.uint8[7], h: ks.uint8[7]):\n    for i in range(7):\n        h[i] = 1\n"
    sch = ks.Schedule(parse(text + "        for k in range(3):\n            h[i] += x[i]"))
    sch.atomic("h")
    sch.bind("i", "threadIdx.x")
    x, h = rng.integers(0, 256, (2, 7), np.uint8)
    sch.build(target)(x, h)
    np.testing.assert_array_equal(h, 1 + 3 * x)


def test_a_streamed_store_stays_a_store(target):
    sch = ks.Schedule(parse("def f(a: ks.float32[N], b: ks.float32[N]):\n    for i in range(N):\n        b[i] = a[i]"))
    sch.stream("b")
    sch.bind("i", "blockIdx.x")
    a, b = np.arange(10, dtype=np.float32).reshape(2, 5)
    sch.build(target)(a, b)
    np.testing.assert_array_equal(b, range(5))


def test_a_tall_array_is_reduced_in_pieces_and_as_pairs_of_narrow_integers(target, rng):
    text = """
def column_tops(x: ks.int16[M, N], tops: ks.int16[N]):
    for j in range(N):
        tops[j] = -9
        for i in range(M):
            tops[j] = max(tops[j], x[i, j])
"""
    built = ks.build(parse(text), ks.Target(target, arch="sm_90") if target == "cuda-sim" else target)
    x, tops = rng.integers(-30_000, 30_000, (1301, 37), np.int16), np.empty(37, np.int16)
    built(x, tops)
    assert built.source("ptx").count(".entry") == 2
    np.testing.assert_array_equal(tops, x.max(0))


def tiled(side=8):
    sch = ks.Schedule(matmul.specialize(M=2 * side, N=side, K=4 * side))
    (block, row), (slab, _) = sch.split("i", side), sch.split("k", side)
    for loop, axis in ((block, "blockIdx.x"), (row, "threadIdx.y"), ("j", "threadIdx.x")):
        sch.bind(loop, axis)
    sch.compute_at(sch.cache_read("C", "A", "shared"), slab)
    return sch


def test_the_simulator_names_the_thread_and_line_of_a_missing_barrier(monkeypatch, tmp_path):
    a, b, c = (np.ones(shape, np.float32) for shape in ((16, 32), (32, 8), (16, 8)))
    tiled().build("cuda-sim")(a, b, c)
    assert (c == 32).all()
    monkeypatch.setenv("KSCRIPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline, "insert_barriers", lambda body, *_: body)
    with pytest.raises(ks.DeviceError, match=r"(?s)race: thread \(.*no barrier between.*kernels.py:\d+ .*A\[i, k\]"):
        tiled().build("cuda-sim")(a, b, c)


@pytest.mark.parametrize(
    ("loop", "axis", "message"),
    [
        ("k", "blockIdx.x", r"Blocks cannot share a reduction"),
        ("i", "threadIdx.x", r"2,000 iterations, and the limit is 1,024"),
        ("j", "threadIdx.x", r"extent N is not a constant"),
        ("i", "warpIdx.x", r"The axes are: blockIdx.x"),
    ],
)
def test_a_binding_that_cannot_work_is_refused(loop, axis, message):
    with pytest.raises(ks.ScheduleError, match=message):
        ks.Schedule(matmul.specialize(M=2000)).bind(loop, axis)


@pytest.mark.parametrize("axis", ["blockIdx.x", "threadIdx.x", "vthread.x"])
def test_a_race_is_refused(axis):
    sch = ks.Schedule(parse("def scan(a: ks.int32[65]):\n    for i in range(64):\n        a[i + 1] += a[i]"))
    with pytest.raises(ks.ScheduleError, match="which iteration"):
        sch.bind("i", axis)


def test_a_launch_past_the_limits_is_refused():
    with pytest.raises(ks.ScheduleError, match="64 x 64 = 4096 threads"):
        tiled(64)
    sch = ks.Schedule(add.specialize(N=20_000))
    sch.bind(sch.split("i", 128)[1], "threadIdx.x")
    sch.cache_read("c", "a", "shared")
    assert ".shared" in sch.build(ks.Target("cuda", arch="sm_80")).source("ptx")
    with pytest.raises(ks.ScheduleError, match="80,000 bytes of shared memory, and sm_53 has 49,152"):
        sch.build(ks.Target("cuda", arch="sm_53"))
    sch = ks.Schedule(add)
    sch.bind("i", "blockIdx.y")
    with pytest.raises(ks.DeviceError, match=r"70,000 values of blockIdx\.y"):
        sch.build("cuda-sim")(*np.zeros((3, 70_000), np.float32))


def test_tensorize_says_what_it_needs():
    schedule = runpy.run_path(str(LESSONS[-1]))["schedule"]
    with pytest.raises(ks.ScheduleError, match="wgmma needs sm_90a"):
        schedule("wgmma").build("cuda-sim")
    with pytest.raises(ks.ScheduleError, match="both factors float16 or both bfloat16"):
        ks.Schedule(matmul).tensorize("i", "mma")
