"""Handles, undo, traces and the wording of refusals."""

import json
import pickle
import random

import numpy as np
import pytest

import kscript as ks

M, N = ks.sizes("M N")


@ks.kernel
def scale(x: ks.float32[M, N], out: ks.float32[M, N]):
    for i, j in ks.grid(M, N):
        out[i, j] = x[i, j] * 2


@ks.kernel
def scan(a: ks.float32[N]):
    for i in range(N - 1):
        a[i + 1] = a[i + 1] + a[i]


VERSION_1 = """{"format": "kscript trace", "version": 1, "steps": [
    ["split", "j", [null, 4]], ["cache_read", "out", "x", "local"],
    ["transform_layout", "out", "x_local", {"index_map": "lambda a, b: [b // 4, a, b % 4]"}],
    ["reorder", "j_o", "i"], ["compute_at", "x_local", "j_o"], ["vectorize", "j_i"]]}"""


def scheduled():
    sch = ks.Schedule(scale)
    outer, inner = sch.split(sch.get_loops("out")[1], factors=[None, np.int64(4)])
    copy = sch.cache_read("out", "x", "local")
    sch.transform_layout("out", "x_local", lambda a, b: (b // 4, a, b % 4))
    sch.reorder(outer, "i")
    sch.compute_at(copy, outer)
    sch.vectorize(inner)
    return sch


def assert_doubles(sch, shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    out = np.empty_like(x)
    sch.build()(x, out)
    np.testing.assert_array_equal(out, x * 2)


def test_a_trace_runs_as_python_and_round_trips():
    original = scheduled()
    sch = ks.Schedule(scale)
    exec(str(original.trace), {"sch": sch})
    assert sch.kernel == original.kernel == pickle.loads(pickle.dumps(original)).kernel
    assert ks.Trace.from_json(original.trace.to_json()) == original.trace == ks.Trace.from_json("\ufeff" + VERSION_1)


def test_a_trace_applies_at_other_sizes():
    assert_doubles(ks.Trace.from_json(VERSION_1).apply(ks.Schedule(scale.specialize(M=3, N=10))), (3, 10))


def test_a_refused_trace_changes_nothing():
    sch = ks.Schedule(scale)
    steps = json.loads(VERSION_1)
    steps["steps"].append(["unroll", "i"])
    with pytest.raises(ks.ScheduleError, match="step 7"):
        ks.Trace.from_json(json.dumps(steps)).apply(sch)
    assert not sch.trace


@pytest.mark.parametrize(
    "text",
    [
        VERSION_1[:-5],
        "[]",
        VERSION_1.replace('"version": 1', '"version": 2'),
        VERSION_1.replace('"reorder"', '"build"'),
        VERSION_1.replace("b // 4", "print(b)"),
        "[" * 100_000,
    ],
    ids=range(6),
)
def test_a_bad_trace_is_a_format_error(text):
    with pytest.raises(ks.FormatError):
        ks.Trace.from_json(text)


def test_undo_and_copy_leave_others_alone():
    sch, before = ks.Schedule(scale), scale.script()
    i, _ = sch.get_loops("out")
    outer, _ = sch.split(i, 4)
    other = sch.copy()
    other.parallel(outer)
    sch.undo()
    sch.vectorize(i)
    assert [len(each.trace) for each in (sch, other)] == [1, 2]
    assert scale.script() == before
    assert_doubles(sch, (5, 3))
    assert_doubles(other, (5, 3))


def test_bad_handles_explain_themselves():
    sch = ks.Schedule(scale)
    sch.split("i", 4)
    with pytest.raises(ks.ScheduleError, match=r"loop i was replaced by i_o, i_i in step 1, sch.split\('i', 4\)"):
        sch.parallel("i")
    with pytest.raises(ks.ScheduleError, match="The blocks are: out"):
        sch.get_block("output")
    with pytest.raises(ks.ScheduleError, match="is a block"):
        sch.parallel(sch.get_block("out"))
    sch.undo()
    with pytest.raises(ks.ScheduleError, match="which is undone"):
        sch.parallel("i_o")
    with pytest.raises(ks.ScheduleError, match="0 have been taken"):
        sch.undo()


@pytest.mark.parametrize("factors", [0, -2, 2.5, [None, None], [], [2, 2], "4", [True, None], 1 << 62])
def test_bad_factors_are_refused(factors):
    sch = ks.Schedule(scale)
    with pytest.raises(ks.ScheduleError, match="factor"):
        sch.split("i", factors)
    assert sch.kernel == ks.Schedule(scale).kernel


def test_a_refusal_shows_the_conflict():
    with pytest.raises(ks.ScheduleError) as refusal:
        ks.Schedule(scan).parallel("i")
    cause, source, carets, advice = str(refusal.value).splitlines()
    assert cause == "cannot run loop i in parallel: iteration i=1 reads a[1], which iteration i=0 writes."
    assert source.endswith("a[i + 1] = a[i + 1] + a[i]")
    assert carets.split() == ["^" * 8, "^" * 4]
    assert advice == 'Loops of block "a" that can run in parallel: none.'


@pytest.mark.parametrize("seed", range(2))
def test_a_tangle_of_fuses_and_splits_stays_right(seed):
    choose, sch = random.Random(seed), ks.Schedule(scale)
    for _ in range(20):
        loops = sch.get_loops("out")
        at = choose.randrange(len(loops))
        if at and choose.random() < 0.6:
            sch.fuse(loops[at - 1], loops[at])
        else:
            sch.split(loops[at], choose.choice([2, 3]))
    assert_doubles(sch, (5, 7))
