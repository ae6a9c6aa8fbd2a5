"""Vectorized loops of any length, with masks, borders, strides, inner loops and reductions."""

import numpy as np
import pytest

import kscript as ks
from codegen.fences import M, N, agrees, lengths, parse
from kscript.lower.pipeline import scalar_loops

LOOPS = {
    "map": """
def f(x: ks.float32[N], y: ks.uint8[N], out: ks.float32[N]):
    for i in ks.vectorized(N):
        out[i] = out[i] * x[i] + y[i] + i
""",
    "branches": """
def f(x: ks.int16[N], y: ks.int16[N], out: ks.int16[N]):
    for i in ks.vectorized(N):
        if x[i] > 2:
            out[i] = y[i]
        elif y[i] != 0:
            out[i] = x[i] // y[i] if x[i] < 0 else y[N - 1 - i]
""",
    "padded": """
def f(x: ks.float32[N], out: ks.float32[N]):
    for i in ks.vectorized(N):
        out[i] = 0.0
        for k in range(-2, 3):
            out[i] += x[i + k] * k if 0 <= i + k < N else 0.0
""",
    "clamped": """
def f(x: ks.uint8[N], out: ks.int32[N]):
    for i in ks.vectorized(N):
        out[i] = ks.int32(x[max(i - 3, 0)]) - x[min(i + 1, N - 1)]
""",
    "ends": """
def f(x: ks.float64[N], out: ks.float64[N]):
    for i in ks.vectorized(1, N):
        if i == 1 or i == N - 1:
            out[i] += 9.0
        else:
            out[i] += x[i + 1] - x[i - 2]
""",
    "strides": """
def f(x: ks.float32[2 * N], rgb: ks.uint8[N, 3], out: ks.float32[N, 2]):
    for i in ks.vectorized(N):
        out[i, 0] = x[2 * i + 1] + rgb[i, 2]
        out[i, 1] = x[i // 2] - rgb[i, 0]
""",
    "lanes that part": """
def f(x: ks.int32[N], out: ks.int32[N]):
    for i in ks.vectorized(N):
        left, steps = x[i] + 4, 0
        while left > 0:
            left -= 1
            if left == 2:
                continue
            steps += left
            if steps > 15:
                break
        for k in range(x[i]):
            steps += k
        out[i] = steps
""",
    "private array": """
def f(x: ks.float32[N], out: ks.float32[N]):
    for i in ks.vectorized(N):
        powers = np.empty(5, np.float32)
        for k in range(5):
            powers[k] = x[i] * k
        out[i] = powers[int(abs(x[i]))]
""",
    "reductions": """
def f(x: ks.float32[N], y: ks.int8[N], floats: ks.float32[2], ints: ks.int64[3]):
    total, top, bits, best, place = 5.0, -np.inf, 0, -np.inf, -1
    for i in ks.vectorized(N):
        total += x[i] * y[i]
        top = max(top, x[i])
        if y[i] > 0:
            bits += y[i]
        if x[i] > best:
            best, place = x[i], i
    floats[0], floats[1], ints[0], ints[1] = total, top, bits, place
""",
    "periodic": """
def f(x: ks.float32[N], out: ks.float32[N]):
    for i in ks.vectorized(N):
        out[i] = x[(i + 1) % N] - 2 * x[(i - 3 + N) % N]
""",
    "shifted by data": """
def f(x: ks.float32[N + 8], by: ks.int32[3], out: ks.float32[N + 8], sums: ks.float32[N + 8]):
    for i in ks.vectorized(N):
        out[i] = x[i + by[0]] if i >= by[2] else x[by[2] - i]
        sums[i + by[1]] += x[i]
""",
    "channels": """
def f(x: ks.uint8[N], rgb: ks.uint8[N, 3], some: ks.float32[N, 3]):
    for i in ks.vectorized(N):
        for c in ks.unroll(3):
            rgb[i, 2 - c] = x[i] + c
        some[i, 0], some[i, 2] = i, x[i]
""",
    "histogram": """
def f(x: ks.int32[N], counts: ks.int64[9]):
    for i in ks.vectorized(N):
        counts[x[i]] += i
""",
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("machine", ["host", "avx512", "neon"])
def test_any_length(like, machine, name):
    like(machine)
    kernel = parse(LOOPS[name])
    compiled = agrees(kernel, lengths())
    assert not scalar_loops(kernel.function)
    assert "ks.vectorized" in compiled.source("lowered")


@pytest.mark.parametrize("name", ["map", "padded", "reductions"])
@pytest.mark.parametrize("length", [3, 12, 24, 100])
def test_constant_length(name, length):
    agrees(parse(LOOPS[name], N=length), [{}])


def test_vector_code_reaches_the_machine():
    compiled = ks.Schedule(parse(LOOPS["map"])).build()
    assert "x float>" in compiled.source("llvm")


def test_the_outer_of_two_vectorized_loops_says_why_it_is_not():
    @ks.kernel
    def nested(x: ks.float32[M, N]):
        for i in ks.vectorized(M):
            for j in ks.vectorized(N):
                x[i, j] += i - j

    assert scalar_loops(nested.function) == {"i": "the loop j inside it is vectorized instead"}
    agrees(nested, [{"M": 3, "N": 19}])


def test_extremes_keep_nan_and_searches_skip_it():
    cases = []
    for position in (0, 5, 40, 66):
        x = np.arange(67, dtype=np.float32) % 13
        x[position] = np.nan
        cases.append([x, np.ones(67, np.int8), np.zeros(2, np.float32), np.zeros(3, np.int64)])
    cases.append([np.full(67, -np.inf, np.float32), *cases[0][1:]])
    agrees(parse(LOOPS["reductions"]), cases)


def test_totals_of_halves_are_kept_in_float32():
    @ks.kernel
    def total(x: ks.float16[M, N], out: ks.float16[1]):
        for i in range(M):
            for j in ks.vectorized(N):
                out[0] += x[i, j]

    out = np.zeros(1, np.float16)
    ks.Schedule(total).build()(np.full((3000, 40), 0.25, np.float16), out)
    assert out[0] == 30_000


def test_in_place_iterations_run_once():
    @ks.kernel
    def double(x: ks.uint8[N], out: ks.uint8[N]):
        for i in ks.vectorized(N):
            out[i] = x[i] + x[i]

    x = np.arange(101, dtype=np.uint8)
    ks.Schedule(double).build()(x, x)
    np.testing.assert_array_equal(x, 2 * np.arange(101))


@pytest.mark.parametrize("pivot", ["k", "k + 1", "0"])
def test_an_unmarked_loop_is_vectorized_around_the_cell_that_all_iterations_read(pivot):
    kernel = parse(f"""
def f(D: ks.int32[N, N]):
    for k, i in ks.grid(N - 1, N):
        for j in range(1, N):
            D[i, j] = D[i, j] - D[i, {pivot}] + 3 * D[k, j]
""")
    assert "ks.vectorized" in agrees(kernel, lengths(1, 2, 9, 35)).source("lowered")


def test_a_search_skips_ahead_and_reads_no_further_than_the_plain_loop_may():
    kernel = parse("""
def f(x: ks.float32[N], y: ks.float32[M], place: ks.int64[1]):
    place[0] = -1
    for i in range(1, N):
        gap = x[i] - y[i - 1]
        if gap > 0 and x[i - 1] == 0:
            place[0] = i
            break
""")

    def case(length, other, hit):
        return [(np.arange(length) == hit).astype(np.float32), np.zeros(other, np.float32), np.zeros(1, np.int64)]

    cases = [case(200, 200, hit) for hit in (0, 1, 32, 33, 64, 199, 200)] + [case(200, 70, 70), case(0, 0, 0)]
    compiled = agrees(kernel, cases)
    assert "ks.vectorized" in compiled.source("lowered")
    with pytest.raises(IndexError, match="index 70 "):
        compiled(*case(200, 70, 71))


def test_rows_stored_last_to_first_and_loaded_as_one_vector():
    kernel = parse("""
def f(x: ks.int32[4, 4], out: ks.int32[16]):
    turned = np.empty((4, 4), np.int32)
    for i in ks.unroll(4):
        for j in ks.vectorized(4):
            turned[3 - i, j] = x[i, j] + 1
    for k in ks.vectorized(16):
        out[k] = turned[k % 4, k // 4]
""")
    agrees(kernel, [{}])


def test_streaming_stores_at_any_alignment():
    @ks.kernel
    def scale(x: ks.float32[N], out: ks.float32[N]):
        for i in ks.vectorized(N):
            with ks.block("out", streaming=True):
                out[i] = 2 * x[i]

    assert "nontemporal" in agrees(scale, lengths()).source("llvm")


def test_a_sentinel_in_a_condition_does_not_wrap():
    @ks.kernel
    def count(out: ks.int64[N], limit: int):
        for i in ks.vectorized(N):
            out[i] = 1 if i + limit > limit else 0

    out = np.zeros(20, np.int64)
    ks.Schedule(count).build()(out, 5)
    assert out.tolist() == [0] + [1] * 19


@pytest.mark.parametrize("loop", ["range", "ks.vectorized"])
def test_checks_moved_out_of_a_loop_still_name_the_first_bad_index(loop):
    compiled = ks.Schedule(
        parse(f"""
def rows(starts: ks.int64[M + 1], picks: ks.int64[M], x: ks.float32[2, N], out: ks.float32[M]):
    for i in range(M):
        out[i] = 0.0
        for p in {loop}(starts[i], starts[i + 1]):
            out[i] += x[picks[i], p]
""")
    ).build()
    x, out = np.arange(40, dtype=np.float32).reshape(2, 20), np.zeros(3, np.float32)
    compiled(np.array([0, 20, 20, 1]), np.array([-1, 99, 99]), x, out)  # Empty rows check nothing.
    assert out.tolist() == [x[1].sum(), 0, 0]
    for starts, picks, index in (
        ([0, 1, 2, 50], [0, 0, 0], 20),
        ([-3, 1, 2, 3], [0, 0, 0], -3),
        ([0, 1, 2, 3], [0, 2, 0], 2),
    ):
        with pytest.raises(IndexError, match=f"index {index} "):
            compiled(np.array(starts), np.array(picks), x, out)
