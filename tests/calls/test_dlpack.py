import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kscript as ks
from calls.kernels import add, poison, scale, whole_numbers
from kscript.ir.dtypes import BFLOAT16
from kscript.runtime import dlpack


class Tensor:
    def __init__(self, array, device=dlpack.CPU):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device, 0


class OldImmutableTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


def test_tensors_are_used_where_they_lie():
    x, out = whole_numbers(6, 8), poison(4, 6)
    scale(Tensor(x[:, ::2]), Tensor(out.T))
    assert_array_equal(out.T, 2 * x[:, ::2])


def test_immutable_tensors_are_only_read():
    x, out = whole_numbers(5), poison(5)
    add(OldImmutableTensor(x), Tensor(np.broadcast_to(x, 5)), out)
    assert_array_equal(out, 2 * x)
    for frozen in (OldImmutableTensor(out), Tensor(np.broadcast_to(out, 5))):
        with pytest.raises(ValueError, match=r"c is written, .* read-only"):
            add(x, x, frozen)


def test_a_tensor_on_another_device_is_refused():
    x = whole_numbers(5)
    with pytest.raises(TypeError, match=r"b must be .* built for the CPU"):
        ks.build(add)(x, Tensor(x, dlpack.CUDA), poison(5))


def test_a_call_lets_go_of_its_tensors():
    x = whole_numbers(5)
    alive = weakref.ref(x)
    add(Tensor(x), Tensor(x), poison(5))
    del x
    gc.collect()
    assert alive() is None


def test_bfloat16_is_lent_and_borrowed():
    class Lender:
        def __dlpack__(self, max_version):
            memory = dlpack.Borrowed(x.ctypes.data, BFLOAT16, x.shape, x.strides, True, x, True)
            return dlpack.lend(memory, (dlpack.CPU, 0), max_version)

    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    ks.parse("def negate(x: ks.bfloat16[2]):\n    for i in range(2):\n        x[i] = -x[i]")(Lender())
    assert x.tolist() == [-1.5, 2]


def test_torch_tensors_take_the_native_entry(slow_calls):
    torch = pytest.importorskip("torch")
    x = torch.arange(2400.0).reshape(40, 60)
    for view in (x, x.T, x[3:, 1::2], x[:1].expand(5, 60), x[:0]):
        for _ in range(2):
            slow_calls.clear()
            out = torch.full(view.shape, torch.nan)
            scale(view, out)
            assert torch.equal(out, 2 * view)
        assert not slow_calls or not view.numel() or not hasattr(view, "__dlpack_c_exchange_api__")

    good = torch.ones(4)
    add(good, good, good)
    assert good.tolist() == [2, 2, 2, 2]
    negated = torch.ones(4, dtype=torch.complex64).conj().imag
    for bad in (good.clone().requires_grad_(), negated, good.to_sparse(), good.to("meta"), good.int(), good.cfloat()):
        with pytest.raises(TypeError, match="add: a must be"):
            add(bad, good, torch.ones(4))
    with pytest.raises(ValueError, match="overlaps itself"):
        add(good, good, torch.ones(1).expand(4))
    with pytest.raises(ValueError, match="a and c overlap"):
        add(good.numpy()[1:], good.clone()[1:], good[:-1])


def test_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")
    x, out = jnp.arange(5.0), poison(5)
    add(x, x, out)
    assert out.tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(ValueError, match="read-only"):
        add(out, out, x)


def test_ks_array_is_a_dense_aligned_copy():
    x = whole_numbers(5, 7).T
    array = ks.array(x, "cpu")
    assert isinstance(array, ks.Array)
    assert (array.device, array.ctypes.data % 64, array.flags.c_contiguous) == ("cpu", 0, True)
    assert array.to("cpu") is array
    scale(array, array)
    copy = array.numpy()
    ks.copy(array, Tensor(x))
    assert_array_equal(copy, 2 * x, strict=True)
    assert_array_equal(array, x)


def test_wrong_copies_and_devices_are_refused():
    array = ks.empty((2, 3), ks.float32)
    with pytest.raises(ValueError, match=r"shape \(3,\) into one of shape \(2, 3\)"):
        ks.copy(array, poison(3))
    with pytest.raises(TypeError, match="float64 into one of float32"):
        ks.copy(array, np.zeros((2, 3)))
    with pytest.raises(ValueError, match="unknown device 'tpu'"):
        array.to("tpu")
