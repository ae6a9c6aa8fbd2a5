"""Calls that the native entry takes by itself, and that must still be checked as Python would check them."""

import array
import gc
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import N, negated, poison, scale, whole_numbers


@ks.kernel
def doubled(x, out):
    for i in range(len(x)):
        out[i] = 2 * x[i]


def test_numpy_scalars_of_other_types(slow_calls):
    x, out = whole_numbers(2, 3), poison(2, 3)
    scale(x, out)
    slow_calls.clear()
    for factor, shift in ((np.float16(1.5), np.int8(-1)), (np.uint8(200), np.uint64(7)), (np.int32(-1), np.int16(3))):
        scale(x, out, factor, shift=shift)
        assert_array_equal(out, x * float(factor) + int(shift))
    assert not slow_calls
    for shift, error in (
        (np.uint64(1 << 63), ValueError),
        (np.float32(1), TypeError),
        (np.timedelta64(1, "s"), TypeError),
    ):
        with pytest.raises(error, match="shift"):
            scale(x, out, shift=shift)


def test_returned_parameters_are_the_callers_own_objects(slow_calls):
    @ks.kernel
    def mixed(x: ks.float32[N], out: ks.float32[N]):
        fresh = np.empty(N, np.float32)
        for i in range(N):
            out[i], fresh[i] = x[i] + 1, x[i] + 2
        return out, fresh, x, N

    x, out = whole_numbers(5), poison(5)
    mixed(x, out)
    slow_calls.clear()
    before = sys.getrefcount(x), sys.getrefcount(out)
    first, fresh, third, length = mixed(out=out, x=x)
    assert first is out and third is x and length == 5 and not slow_calls
    assert_array_equal(fresh, x + 2)
    del first, third
    assert before == (sys.getrefcount(x), sys.getrefcount(out))
    unaligned = np.zeros(21, np.uint8)[1:].view(np.float32)
    assert negated(x, unaligned) is unaligned
    assert_array_equal(unaligned, -x)


def test_views_that_interleave_are_told_from_those_that_overlap(rng, slow_calls):
    def view(of, shape):
        steps = rng.choice([-2, -1, 1, 2, 3], 2)
        row, column = (
            rng.integers(0, 12 - (length - 1) * abs(step)) for length, step in zip(shape, steps, strict=True)
        )
        return (of.T if rng.random() < 0.2 else of)[row:, column:][:: abs(steps[0]), :: abs(steps[1])][
            : shape[0], : shape[1]
        ][:: np.sign(steps[0]), :: np.sign(steps[1])]

    memory = poison(12, 12)
    for _ in range(1500):
        memory[:] = np.arange(144).reshape(12, 12)
        shape = rng.integers(1, 5, 2)
        x, out = view(memory, shape), view(memory, shape)
        if np.shares_memory(x, out) and not np.array_equal(x, out):
            with pytest.raises(ValueError, match="overlap"):
                scale(x, out)
        else:
            expected = 2 * x
            scale(x, out)
            assert_array_equal(out, expected)
    for x, out in ((memory[:4, :6], memory[:4, 6:]), (memory[:4, ::2], memory[:4, 1::2])):
        scale(x, out)
        slow_calls.clear()
        scale(x, out)
        assert not slow_calls


def test_types_are_inferred_from_each_torch_tensor():
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.int32, torch.float32, torch.int32):
        x, out = torch.arange(5, dtype=dtype), torch.zeros(5, dtype=dtype)
        doubled(x, out)
        assert out.tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(TypeError, match="layout"):
        doubled(x.to_sparse(), out)


def test_a_built_kernel_with_inferred_types_pickles_and_says_how_to_save_it(tmp_path):
    x, out, built = whole_numbers(5), poison(5), ks.build(doubled)
    pickle.loads(pickle.dumps(built))(x, out)
    assert_array_equal(out, 2 * x)
    with pytest.raises(TypeError, match="specialize"):
        built.save(tmp_path / "doubled.ks")


def test_torch_takes_a_bfloat16_array_without_a_copy():
    torch = pytest.importorskip("torch")
    ones = ks.array(torch.ones(3, dtype=torch.bfloat16))
    torch.from_dlpack(ones).mul_(3)
    assert ones.tolist() == [3, 3, 3]


def test_a_tensor_with_the_buffer_protocol_is_borrowed_for_the_call_alone(slow_calls):
    class Samples(array.array):
        def __dlpack__(self, **options):
            return np.frombuffer(self, np.float32).__dlpack__(**options)

    x, out = Samples("f", [1, 2, 3]), Samples("f", [0, 0, 0])
    negated(x, poison(3))
    slow_calls.clear()
    assert negated(x, out) is out and list(out) == [-1, -2, -3] and not slow_calls
    with pytest.raises(ValueError, match="shape"):
        negated(x, poison(4))
    gc.collect()
    x.append(4), out.append(4)  # which a loan that is still out would forbid
