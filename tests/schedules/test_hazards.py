"""Schedules that other compilers get wrong. Each is refused or gives the values that numpy gives."""

from dataclasses import dataclass

import numpy as np
import pytest

import kscript as ks
from kscript.analysis import validate

SIZES = dict(zip("MNK", ks.sizes("M N K"), strict=True))


@dataclass(frozen=True)
class Hazard:
    """With a `refusal`, the last step must be refused in those words, and the steps before it must be right."""

    text: str
    steps: str
    reference: object
    refusal: str = ""
    sizes: tuple = (0, 1, 3, 10, 101, 2000)

    def schedule(self):
        sch = ks.Schedule(ks.parse(self.text, SIZES))
        *steps, last = (f"sch.{step}" for step in self.steps.split("; "))
        for step in steps:
            eval(step)
        if not self.refusal:
            eval(last)
            return sch
        before = sch.script()
        with pytest.raises(ks.ScheduleError, match=self.refusal):
            eval(last)
        assert sch.script() == before
        return sch


def diagonal_steps(a):
    for i in range(len(a) - 1):
        a[i + 1, :-1] = a[i, 1:] + 1
    return a


def last_on_diagonal(x, out):
    for i, row in enumerate(x):
        out[i : i + len(row)] = row
    return out


def scattered(at, x, out):
    out[at] = x
    return out


def horner(x, out):
    for plane in x.reshape(len(x), 6).T:
        out = out * 3 + plane
    return out


def on_even_cells(x, out):
    out[::2] = x
    return out


def until_positive(x, out):
    out[~np.logical_or.accumulate(x > 0)] = 1
    return out


UNTIL = """
def until(x: ks.int32[N], out: ks.int32[N]):
    for i in range(N):
        if x[i] > 0:
            break
        out[i] = 1
"""
SCAN = """
def scan(a: ks.int32[N + 1]):
    for i in range(N):
        a[i + 1] += a[i]
"""
HISTOGRAM = """
def histogram(at: ks.uint8[N], h: ks.int64[7]):
    for i in range(N):
        h[at[i]] += 1
"""
OVERWRITTEN = """
def overwritten(x: ks.int32[N], out: ks.int32[N]):
    t = np.empty(N, ks.int32)
    for i in range(N):
        t[i] = 2 * x[i]
    for j in range(N):
        x[j] = 100
    for k in range(N):
        out[k] = t[k]
"""
TOTAL = """
def total(x: ks.int32[{size}], out: ks.int32[()]):
    out[()] = 5
    for k in range({size}):
        out[()] += x[k]
"""
SMALL = (0, 1, 3, 10, 60)

HAZARDS = {
    "a scan in parallel": Hazard(SCAN, "parallel('i')", lambda a: a.cumsum(), "iteration"),
    "a scan in vectors": Hazard(SCAN, "vectorize('i')", lambda a: a.cumsum(), "iteration"),
    "a break in parallel": Hazard(UNTIL, "parallel('i')", until_positive, "break"),
    "a break in vectors": Hazard(UNTIL, "vectorize('i')", until_positive, "break"),
    "a skewed dependence": Hazard(
        """
        def skewed(a: ks.int32[M + 1, N + 1]):
            for i, j in ks.grid(M, N):
                a[i + 1, j] = a[i, j + 1] + 1
        """,
        "reorder('j', 'i')",
        diagonal_steps,
        "cannot reorder",
        SMALL,
    ),
    "the last write wins": Hazard(
        """
        def overlap(x: ks.int32[M, N], out: ks.int32[M + N]):
            for i, j in ks.grid(M, N):
                out[i + j] = x[i, j]
        """,
        "reorder('j', 'i')",
        last_on_diagonal,
        "cannot reorder",
        SMALL,
    ),
    "a scatter in parallel": Hazard(
        """
        def scatter(at: ks.int64[N], x: ks.int32[N], out: ks.int32[7]):
            for i in range(N):
                out[at[i]] = x[i]
        """,
        "parallel('i')",
        scattered,
        "cannot run loop i in parallel",
    ),
    "a histogram in parallel": Hazard(HISTOGRAM, "parallel('i')", lambda at, h: h + np.bincount(at, None, 7), "atomic"),
    "an atomic histogram": Hazard(HISTOGRAM, "atomic('h'); parallel('i')", lambda at, h: h + np.bincount(at, None, 7)),
    "a false reduction": Hazard(
        """
        def horner(x: ks.int32[N, 2, 3], out: ks.int32[N]):
            for i, j, k in ks.grid(N, 2, 3):
                with ks.block("out"):
                    vi, vj, vk = ks.axis.remap("SRR", [i, j, k])
                    out[vi] = out[vi] * 3 + x[vi, vj, vk]
        """,
        "reorder('k', 'j')",
        horner,
        "cannot reorder",
    ),
    "inlining past a write": Hazard(OVERWRITTEN, "compute_inline('t')", lambda x: (x * 0 + 100, 2 * x), "may change x"),
    "moving past a write": Hazard(
        OVERWRITTEN, "compute_at('t', 'k')", lambda x: (x * 0 + 100, 2 * x), "cannot compute"
    ),
    "inlining a reversal in place": Hazard(
        """
        def reverse(a: ks.int32[N]):
            t = np.empty(N, ks.int32)
            for i in range(N):
                t[i] = a[N - 1 - i]
            for j in range(N):
                a[j] = t[j]
        """,
        "compute_inline('t')",
        lambda a: a[::-1],
        "may change a",
    ),
    "merging with a reversed reader": Hazard(
        """
        def mirrored(x: ks.int32[N], b: ks.int32[N], out: ks.int32[N]):
            for i in range(N):
                b[i] = 2 * x[i]
            for j in range(N):
                out[j] = b[N - 1 - j]
        """,
        "merge('i', 'j')",
        lambda x: (2 * x, 2 * x[::-1]),
        "cannot merge",
    ),
    "merging with a reader of the total": Hazard(
        """
        def scaled(x: ks.float32[N], out: ks.float32[N]):
            m = ks.float32(1)
            for i in range(N):
                m = max(m, x[i])
            for j in range(N):
                out[j] = x[j] / m
        """,
        "merge('i', 'j')",
        lambda x: x / x.max(initial=1),
        "cannot merge",
    ),
    "an output that its reader needs half of": Hazard(
        """
        def half(x: ks.int32[8], b: ks.int32[8], out: ks.int32[4]):
            for i in range(8):
                b[i] = x[i] + 1
            for j in range(4):
                out[j] = b[j]
        """,
        "compute_at('b', 'j')",
        lambda x: (x + 1, x[:4] + 1),
        "all of its cells",
    ),
    "a cached write with gaps": Hazard(
        """
        def spread(x: ks.int32[N], out: ks.int32[2 * N]):
            for i in range(N):
                out[2 * i] = x[i]
        """,
        "cache_write('out', 'out', 'local')",
        on_even_cells,
    ),
    "unused partial sums": Hazard(TOTAL.format(size=3), "split('k', 8); rfactor('k_i', 0)", lambda x: x.sum() + 5),
    "a sum that starts at five": Hazard(
        TOTAL.format(size="N"), "split('k', 16); rfactor('k_o', 0); parallel('k_o')", lambda x: x.sum() + 5
    ),
    "an inner split that overshoots": Hazard(
        """
        def add(x: ks.int32[16], out: ks.int32[16]):
            for i in range(16):
                out[i] += x[i]
        """,
        "split('i', 2); split('i_i', 4); reorder('i_i_i', 'i_o', 'i_i_o')",
        lambda x, out: out + x,
    ),
    "a guard around an init": Hazard(
        """
        def rows(x: ks.int32[101, N], out: ks.int32[101]):
            t = np.empty(101, ks.int32)
            for i in range(101):
                t[i] = 0
                for k in range(N):
                    t[i] += x[i, k]
            for j in range(101):
                out[j] = t[j]
        """,
        "split('j', 100); compute_at('t', 'j_o')",
        lambda x: x.sum(axis=1),
        sizes=SMALL,
    ),
    "a layout that loses cells": Hazard(
        OVERWRITTEN, "transform_layout('t', 't', lambda i: i // 2)", lambda x: (x * 0 + 100, 2 * x), "same place"
    ),
    "a triangle turned over": Hazard(
        """
        def lower(x: ks.int32[N, N], out: ks.int32[N, N]):
            for i in range(N):
                for j in range(i + 1):
                    out[i, j] += x[i, j]
        """,
        "reorder('j', 'i')",
        lambda x, out: out + np.tril(x),
        sizes=SMALL,
    ),
    "a guarded division in vectors": Hazard(
        """
        def divide(x: ks.int32[N], d: ks.int32[N], out: ks.int32[N]):
            for i in range(N):
                if d[i] != 0:
                    out[i] = x[i] // d[i]
        """,
        "split('i', 4); vectorize('i_i')",
        lambda x, d, out: np.where(d != 0, x // d, out),
    ),
    "a size check that would be lost": Hazard(
        """
        def first(x: ks.int32[M], like: ks.int8[N], out: ks.int32[1]):
            assert N > 0
            t = np.empty(N, ks.int32)
            for i in range(N):
                t[i] = x[i]
            out[0] = t[0]
        """,
        "compute_inline('t')",
        lambda x, like: x[len(like) - 1] * 0 + x[:1],
        "in range only at some sizes",
        (1, 3, 10),
    ),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name):
    hazard = HAZARDS[name]
    ks.testing.check(hazard.schedule(), hazard.reference, sizes=hazard.sizes, max_examples=30, seed=0)


@pytest.mark.parametrize(
    ("check", "name"),
    [
        ("check_bounds", "a size check that would be lost"),
        ("check_coverage", "an output that its reader needs half of"),
        ("check_orders", "a skewed dependence"),
        ("check_races", "a scatter in parallel"),
    ],
)
def test_each_check_of_the_validator_is_needed(check, name, monkeypatch):
    monkeypatch.setattr(validate, check, lambda *_: None)
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        test_hazard(name)


def test_check_names_the_step_that_an_unsound_validator_let_through(monkeypatch):
    monkeypatch.setattr(validate, "check_orders", lambda *_: None)
    sch = ks.Schedule(ks.parse(HAZARDS["the last write wins"].text, SIZES))
    sch.split("i", 2)
    sch.reorder("j", "i_o")
    sch.unroll("i_i")
    with pytest.raises(AssertionError, match=r"first step that differs is step 2 of 3: sch.reorder\('j', 'i_o'\)"):
        ks.testing.check(sch, seed=0)
    with pytest.raises(AssertionError, match="first step that differs"):
        ks.testing.check_schedules(sch.original, seed=0)


@pytest.mark.parametrize("marker", ["parallel", "vectorized"])
def test_a_scan_marked_in_source_is_refused(marker):
    with pytest.raises(ks.KernelError, match=f"loop i cannot be {marker}"):
        ks.parse(SCAN.replace("range", f"ks.{marker}"), SIZES)


def test_a_false_declaration_is_an_error():
    with pytest.raises(ks.KernelError, match=r"t\[vi \+ 1\]"):

        @ks.kernel
        def pairs(t: ks.int32[9], out: ks.int32[8]):
            for i in range(8):
                with ks.block("out"):
                    vi = ks.axis.remap("S", [i])
                    ks.reads(t[vi])
                    out[vi] = t[vi] + t[vi + 1]


def test_schedules_of_one_kernel_are_independent():
    kernel = ks.parse(TOTAL.format(size="N"), SIZES)
    text, changed, other = kernel.script(), ks.Schedule(kernel), ks.Schedule(kernel)
    untouched = other.script()
    changed.vectorize(changed.split("k", 8)[1])
    assert (kernel.script(), other.script()) == (text, untouched) and changed.script() != untouched
    for thing in (kernel, changed, other):
        ks.testing.check(thing, lambda x: x.sum() + 5, max_examples=10, seed=0)


def test_a_shared_tile_that_is_refilled_has_its_barriers():
    """The simulator raises on a missing barrier, and on one that only some threads reach."""
    text = """
    def weigh(w: ks.int32[K], x: ks.int32[N, K], out: ks.int32[N]):
        for i in range(N):
            out[i] = 0
            for k in range(K):
                out[i] += x[i, k] * w[k]
    """
    sch = ks.Schedule(ks.parse(text, SIZES))
    block, thread = sch.split("i", 64)
    tile, _ = sch.split("k", 48)
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.compute_at(sch.cache_read("out", "w", "shared"), tile)
    sizes = {"N": [1, 70], "K": [5, 100]}
    ks.testing.check(sch, lambda w, x: x @ w, target="cuda-sim", sizes=sizes, max_examples=8, seed=0)
