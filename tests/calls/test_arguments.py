import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import M, N, add, gather, matmul, poison, scale, squared, whole_numbers


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def in_records(array):
    records = np.zeros(array.shape, [("tag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "dense": np.copy,
    "transposed": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 3, axis=1)[:, ::3],
    "reversed": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "padded": lambda array: np.pad(array, 1)[1:-1, 1:-1],
    "unaligned": unaligned,
    "field": in_records,
}


@pytest.mark.parametrize("shape", [(3, 5), (67, 45), (1, 700), (4, 0)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_and_written(layout, shape):
    x = whole_numbers(*shape)
    for _ in range(2):  # through Python, then through the native entry
        for given, out in ((LAYOUTS[layout](x), poison(*shape)), (x, LAYOUTS[layout](poison(*shape)))):
            scale(given, out)
            assert_array_equal(out, 2 * x)


def test_a_strided_output_leaves_its_gaps():
    storage, x = np.full(3001, 7, np.float32), whole_numbers(1000)
    add(x, x, storage[1::3])
    assert_array_equal(storage[1::3], 2 * x)
    assert (np.delete(storage, np.s_[1::3]) == 7).all()


@pytest.mark.parametrize("source", [(1, 50), (40, 1), ()])
def test_broadcast_inputs(source):
    x, out = np.broadcast_to(whole_numbers(*source), (40, 50)), poison(40, 50)
    scale(x, out)
    assert_array_equal(out, 2 * x)


@pytest.mark.parametrize("size", [5, 150])
def test_matmul_of_transposed_and_strided_arrays(size):
    a, b = whole_numbers(size + 2, size).T, whole_numbers(size + 2, 2 * size, seed=1)[:, ::2]
    for _ in range(2):
        c = poison(size, size).T
        matmul(a, b, c)
        assert_array_equal(c, a @ b)


@pytest.mark.parametrize("layout", ["transposed", "strided", "reversed"])
def test_an_input_that_a_schedule_would_gather_often(layout):
    sch = ks.Schedule(matmul)
    i, j, k = sch.get_loops("C")
    sch.reorder(i, k, j)
    sch.vectorize(j)
    a, b, c = whole_numbers(20, 70), whole_numbers(70, 45, seed=1), poison(20, 45)
    sch.build()(a, LAYOUTS[layout](b), c)
    assert_array_equal(c, a @ b)


def test_memory_maps_and_read_only_inputs(tmp_path):
    whole_numbers(9).tofile(tmp_path / "x")
    x, out = np.memmap(tmp_path / "x", np.float32, "r"), np.memmap(tmp_path / "out", np.float32, "w+", shape=9)
    add(x, x, out)
    add(x, x, out)
    assert_array_equal(np.fromfile(tmp_path / "out", np.float32), 2 * x)
    with pytest.raises(ValueError, match="c is written, so it must be writable"):
        add(out, out, x)


def test_more_than_2_to_the_32_elements(tmp_path):
    @ks.kernel
    def mark_end(x: ks.uint8[N]):
        for i in range(max(N - 3, 0), N):
            x[i] = 1
        return N

    sparse = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=2**32 + 5)
    assert mark_end(sparse) == 2**32 + 5
    assert sparse[-4:].tolist() == [0, 1, 1, 1]
    assert not sparse[:8].any()


def test_repeated_calls_stay_native(slow_calls):
    x, out = whole_numbers(40, 40), poison(40, 40)
    calls = [
        lambda: scale(x, out),
        lambda: scale(x.T, out, 3),
        lambda: scale(x[:2, :3], out[:2, :3], np.float32(3)),
        lambda: scale(out=out, x=x, shift=np.int64(1)),
        lambda: scale(out, out, 0.5, shift=True),
        lambda: scale(ks.array(x), out),
    ]
    for call in calls:
        call()
    slow_calls.clear()
    for call in calls:
        call()
    assert slow_calls == []


def test_keywords_and_defaults():
    x, out = whole_numbers(2, 3), poison(2, 3)
    for args, kwargs, expected in [
        ((x, out), {}, 2 * x),
        ((x, out, 3), {}, 3 * x),
        ((x,), {"shift": 5, "out": out}, 2 * x + 5),
        ((), {"".join(["fac", "tor"]): np.float16(0.5), "out": out, "x": x}, x / 2),
        ((x, out, np.array(4.0)), {"shift": np.uint8(1)}, 4 * x + 1),
    ]:
        scale(*args, **kwargs)
        assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        ("ks.int8", [np.int8(-128), np.int8(127)]),
        ("ks.uint64", [np.uint64(0), np.uint64(2**64 - 1)]),
        ("ks.float16", [np.float16(-0.1), np.float16("inf")]),
        ("ks.bfloat16", [ml_dtypes.bfloat16(3.14)]),
        ("ks.float32", [np.float32(0.1), np.float32("-inf")]),
        ("int", [-(2**63), 2**63 - 1]),
        ("float", [0.1, 5e-324]),
        ("bool", [True, False]),
    ],
)
def test_scalars_go_in_and_come_back(annotation, values):
    identity = ks.parse(f"def identity(x: {annotation}):\n    return x")
    for value in values:
        for given in (value, value, np.asarray(value).item()):
            assert (type(identity(given)), identity(given)) == (type(value), value)


def test_results_belong_to_the_caller():
    @ks.kernel
    def summary(x: ks.int32[M, N]):
        first = np.empty(M, np.int32)
        for i in range(M):
            first[i] = x[i, 0]
        return first, x[0, 0], M * N

    x = whole_numbers(3, 4, dtype=np.int32)
    for _ in range(2):
        first, corner, count = summary(x)
        assert_array_equal(first, x[:, 0], strict=True)
        assert (corner, type(corner), count, type(count)) == (x[0, 0], np.int32, 12, int)
        own = np.empty(1)
        assert sys.getrefcount(first) == sys.getrefcount(own)
    assert squared(np.empty(0)).shape == (0,)


def test_calls_keep_no_references():
    x, dtype = whole_numbers(5, dtype=np.float64), np.dtype(np.float64)
    squared(x)
    before = sys.getrefcount(x), sys.getrefcount(dtype)
    for _ in range(100):
        squared(x)
    assert (sys.getrefcount(x), sys.getrefcount(dtype)) == before


X = whole_numbers(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda out: scale(X), TypeError, r"scale\(x, out, factor, shift\) is missing out"),
        (lambda out: scale(X, out, 1, 2), TypeError, r"takes 3 positional arguments \(x, out, factor\), but got 4"),
        (lambda out: scale(X, out, x=X), TypeError, "two values for x"),
        (lambda out: scale(X, out, gain=1), TypeError, "no parameter 'gain'"),
        (lambda out: scale(X.astype("f8"), out), TypeError, "x must be an array of float32, but got one of float64"),
        (lambda out: scale(X.astype("i4"), out), TypeError, "x must be .*float32.*int32"),
        (lambda out: scale(X.astype(">f4"), out), TypeError, "x must be .* other byte order"),
        (lambda out: scale(X.tolist(), out), TypeError, "x must be .*array.* list"),
        (lambda out: scale(None, out), TypeError, "x must be .* None"),
        (lambda out: scale(np.ma.array(X), out), TypeError, "x is a masked array"),
        (lambda out: scale(X, out, "2"), TypeError, "factor must be a number .* str"),
        (lambda out: scale(X, out, 1j), TypeError, "factor must be a number .* complex"),
        (lambda out: scale(X, out, X), TypeError, "factor must be a number .* ndarray"),
        (lambda out: scale(X, out, shift=1.0), TypeError, "shift must be an integer .* float 1.0"),
        (lambda out: scale(X, out, shift=2**63), ValueError, "shift must fit int64"),
        (lambda out: scale(X, out, 1e39), ValueError, "factor must fit float32"),
        (lambda out: scale(X, out, 10**400), ValueError, "factor must fit float32"),
        (lambda out: scale(X[0], out), ValueError, "x must have rank 2, but got rank 1"),
        (
            lambda out: scale(X[:, :2], out),
            ValueError,
            r"out must have shape \(M, N\) = \(2, 2\), but got \(2, 3\).* of x",
        ),
        (lambda out: scale(X, np.broadcast_to(out, (2, 3))), ValueError, "out is written, .* read-only"),
        (lambda out: scale(X, as_strided(out, strides=(0, 4))), ValueError, "out .* overlaps itself"),
        (lambda out: scale(X, as_strided(out, strides=(8, 4))), ValueError, "out .* overlaps itself"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(call, error, message):
    out = poison(2, 3)
    scale(X, poison(2, 3))
    scale(X.copy("F"), poison(2, 3))
    with pytest.raises(error, match=message):
        call(out)
    assert np.isnan(out).all()


def test_sizes_follow_from_formulas():
    @ks.kernel
    def pair_sums(x: ks.float32[2 * N + 1]):
        out = np.empty(N, np.float32)
        for i in range(N):
            out[i] = x[2 * i] + x[2 * i + 1]
        return out

    assert pair_sums(np.arange(5, dtype=np.float32)).tolist() == [1, 5]
    for length in (0, 4):
        with pytest.raises(ValueError, match=rf"x must have shape \(2 \* N \+ 1,\), but got \({length},\)"):
            pair_sums(np.zeros(length, np.float32))


def test_a_size_that_no_call_gives_is_refused():
    with pytest.raises(ks.KernelError, match="size N of halves cannot be determined"):

        @ks.kernel
        def halves(x: ks.float32[N // 2]):
            x[0] = 1.0


def test_a_failed_assert_shows_the_arguments():
    @ks.kernel
    def by_fours(out: ks.float32[N], step: int):
        assert N % 4 == 0
        for i in range(N):
            out[i] = step

    out = poison(6)
    with pytest.raises(AssertionError, match=r"(?s)N % 4 == 0.*out of shape \(6,\), step=3"):
        by_fours(out, 3)
    assert np.isnan(out).all()


def test_an_index_from_data_is_checked():
    x, out = whole_numbers(10), poison(3)
    with pytest.raises(IndexError, match=r"(?s)10.*x\[index\[i\]\]"):
        gather(x, np.array([0, 10, 1]), out)
    gather(x, np.array([0, -1, 1]), out)
    assert_array_equal(out, x[[0, -1, 1]])


def test_large_temporaries():
    @ks.kernel(auto=False)
    def last_of(n: int, index: ks.int64[1]):
        table = ks.alloc_buffer((n, 1024), "float64", scope="local")
        for i, j in ks.grid(n, 1024):
            table[i, j] = i + j
        return table[index[0], index[0] // 4]

    assert last_of(4096, np.array([4095])) == 4095 + 1023
    with pytest.raises(MemoryError, match="last_of"):
        last_of(2**40, np.array([0]))


def test_a_result_too_large_is_a_memory_error():
    ones = ks.parse("def ones(n: int):\n    out = np.full((n, n), 1.0)\n    return out")
    for n in (2**28, 2**40):
        with pytest.raises(MemoryError, match=f"n={n}"):
            ones(n)
    assert ones(2).tolist() == [[1, 1], [1, 1]]


def test_specialize_fixes_sizes():
    narrow, x = scale.specialize(N=3), whole_numbers(5, 3)
    out = poison(5, 3)
    narrow(x, out)
    assert_array_equal(out, 2 * x)
    with pytest.raises(ValueError, match=r"x must have shape \(M, 3\)"):
        narrow(x.T, out.T)
    with pytest.raises(ValueError, match="no size Q; its sizes are: M, N"):
        scale.specialize(Q=1)


def test_generated_code_can_be_read():
    built = ks.build(add)
    assert "fadd" in built.source("llvm")
    assert "kernel" in built.source("asm")
    assert "a[" in ks.lower(add)
    with pytest.raises(ValueError, match="'llvm' and 'asm'"):
        built.source("ptx")
    with pytest.raises(TypeError, match=r"@ks\.kernel"):
        ks.build(np.add)
