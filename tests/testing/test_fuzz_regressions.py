"""Kernels and schedules that fuzzing once found wrong, reduced."""

import pytest

import kscript as ks
from kscript.ir.verify import verify

SIZES = dict(zip("MNK", ks.sizes("M N K"), strict=True))

ROW_SUMS = """
def f(x: ks.int32[M, N], out: ks.int32[M]):
    for i in range(M):
        out[i] = 5
        for k in range(N):
            out[i] += x[i, k]
"""
STAGED = """
def f(x: ks.int32[M], s: ks.int32[()], out: ks.int32[M]):
    t = np.empty(M, ks.int32)
    for i in range(M):
        t[i] = x[i] * 2
    for j in range(M):
        out[j] = t[j] + s[()]
"""
# A kernel with the steps to take on it. Without steps it is scheduled automatically.
CASES = {
    "a prefetch that overlaps itself": (
        ROW_SUMS,
        "fuse('i', 'k'); prefetch('out', 'x', 'i_k_fused', 4); split('i_k_fused', 2); split('i_k_fused_i', 4)",
    ),
    "a reduction of one term prints as one": (ROW_SUMS, "rfactor('k', 0)"),
    "an update of one term without its init": (ROW_SUMS, "rfactor('k', 0); decompose_reduction('out_rf', 'k')"),
    "a block with no axes inside a loop": (STAGED, "prefetch('out', 's', 'j')"),
    "inlining drops the prefetch of its buffer": (STAGED, "prefetch('out', 't', 'j'); compute_inline('t')"),
    "a cache is not loaded where the block stores first": (
        """
        def f(x: ks.int32[M]):
            t = np.empty(M, ks.int32)
            for i in range(M):
                with ks.block("t"):
                    t[i] = x[i]
                    x[i] = t[i] + 1
            return t
        """,
        "cache_write('t', 't', 'local')",
    ),
    "stack memory is shared by unrolled copies": (
        """
        def f(x: ks.int32[M, N], out: ks.int32[3]):
            for i in ks.unroll(3):
                out[i] = 0
                for j in range(M):
                    bits = ks.int32(0)
                    for k in range(N):
                        bits |= x[j, k] * i
                    out[i] += bits
        """,
        "get_blocks()",
    ),
    "rfactor leaves an axis of one value": (
        """
        def f(x: ks.float64[1, 1], out: ks.float64[1], like: ks.int8[N]):
            for i in range(1):
                best = ks.float64(1)
                for j, k in ks.grid(1, N):
                    best = max(best, x[j, i])
                out[i] = best
        """,
        "rfactor('k', -1)",
    ),
    "a copy of cells that each turn rewrites": (
        """
        def f(x: ks.int32[N + N, N], out: ks.int32[N, N]):
            for i in range(N):
                for j in range(N):
                    x[i + j, j] += 1
                for k in range(N):
                    out[i, k] = x[i + k, k]
        """,
        "cache_read('out', 'x', 'local'); split('x_local_k', 2)",
    ),
    "partial results that are updated once": (
        """
        def f(x: ks.int32[M, K + M], like: ks.int8[K]):
            for i, j, k in ks.grid(K, M, M):
                x[k, i + j] += 1
        """,
        "rfactor('i', 0)",
    ),
    **{
        f"an index that only seems to follow the reduction, under {step}": (
            """
            def f(x: ks.int32[M, 8], out: ks.int32[M]):
                for i, k in ks.grid(M, 8):
                    out[i + k // 8] += x[i, k]
            """,
            step,
        )
        for step in ("cache_write('out', 'out', 'local')", "rfactor('k', 0)")
    },
    "a short loop moves inwards": (
        """
        def f(x: ks.uint8[4], out: ks.uint8[4, 4]):
            for i, j in ks.grid(4, 4):
                out[i, j] = x[i]
        """,
        "",
    ),
}


def test_a_cache_is_not_loaded_before_a_write_inside_the_reduction_loops():
    text = """
    def f(x: ks.int32[N, 4], out: ks.int32[N]):
        for i in reversed(range(N)):
            out[i] = 0
        for j, k in ks.grid(N, 4):
            out[j] += x[j, k]
    """
    sch = ks.Schedule(ks.parse(text, SIZES))
    sch.compute_at("out", sch.split("k", 4)[0])
    with pytest.raises(ks.ScheduleError, match="uses out during the reduction"):
        sch.cache_write("out_1", "out", "local")


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    text, steps = CASES[name]
    kernel = ks.parse(text, SIZES)
    sch = ks.Schedule(kernel) if steps else ks.auto_schedule(kernel)
    for step in filter(None, steps.split("; ")):
        eval(f"sch.{step}")
    verify(sch.function)
    assert ks.parse(sch.script()) == sch.kernel
    ks.testing.check(sch, max_examples=24, seed=0)
