"""The launch path through the real pycuda. `test_launch` runs this file in a process of its own."""

import atexit
import gc
import sys
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import kscript as ks
from cuda import stand_in_driver
from cuda.kernels import add, gather, half_matmul, scaled_sum
from kscript.runtime import dlpack


@pytest.fixture(scope="module")
def installed():
    driver = stand_in_driver.install()
    atexit.register(setattr, driver.hook, "value", None)
    return driver


@pytest.fixture(autouse=True)
def driver(installed):
    installed.calls.clear()
    yield installed
    assert not installed.errors


def on_gpu(*arrays):
    return [ks.array(array, "cuda") for array in arrays]


def vectors(rng, size=1000):
    return rng.standard_normal((3, size), np.float32)


def test_the_target_is_the_gpu_that_is_present():
    assert ks.Target("cuda").arch == "sm_90a"
    with pytest.raises(ks.DeviceError, match="built for sm_120, but the GPU is sm_90a"):
        ks.build(add, ks.Target("cuda", arch="sm_120"))(*np.zeros((3, 4), np.float32))


def test_numpy_arrays_are_copied_in_and_out(rng):
    a, b, c = vectors(rng)
    ks.build(add, "cuda")(a, b[::-1], c)
    np.testing.assert_array_equal(c, a + b[::-1])


def test_a_plain_call_runs_where_its_arrays_are_and_a_repeat_only_launches(rng, driver):
    a, b, c = vectors(rng)
    arrays = on_gpu(a, b, c)
    add(*arrays)
    driver.calls.clear()
    add(*arrays)
    assert driver.names() == ["CtxPushCurrent", "LaunchKernel", "CtxPopCurrent"]
    np.testing.assert_array_equal(arrays[2].numpy(), a + b)


def test_scalars_temporaries_and_results_use_pooled_memory(rng, driver):
    x = rng.integers(-9, 9, 40_000).astype(np.float32)
    (resident,) = on_gpu(x)
    assert scaled_sum(resident, 0.5, True) == -x.sum() / 2
    driver.calls.clear()
    assert scaled_sum(resident, 2, False) == x.sum() * 2
    assert "MemAlloc" not in driver.names()


def test_a_bad_index_raises_and_the_gpu_lives_on():
    table, out = on_gpu(np.arange(5.0), np.zeros(2))
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        gather(table, *on_gpu(np.array([1, 7])), out)
    gather(table, *on_gpu(np.array([1, -1])), out)
    assert out.numpy().tolist() == [1, 4]


def test_tensor_maps_and_large_shared_memory(rng, driver):
    a, b = (rng.integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in ((72, 80), (80, 56)))
    c = np.zeros((72, 56), np.float32)
    ks.build(half_matmul("bfloat16"), "cuda")(a, b, c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.astype("f4"))
    assert {"TensorMapEncodeTiled", "FuncSetAttribute"} <= set(driver.names())


def test_running_out_of_memory():
    with pytest.raises(ks.DeviceError, match="out of memory"):
        ks.array(np.zeros(stand_in_driver.MEMORY_BYTES + 1, np.uint8), "cuda")


def streams_in_order(driver):
    """Which stream each event is recorded on and awaited by, and where the launches come between."""
    position = {"EventRecord": 1, "StreamWaitEvent": 0, "LaunchKernel": 8}
    return [(name, arguments[position[name]]) for name, arguments in driver.calls if name in position]


AROUND_LAUNCH = [
    ("EventRecord", 77),
    ("StreamWaitEvent", 0),
    ("LaunchKernel", 0),
    ("EventRecord", 0),
    ("StreamWaitEvent", 77),
]


def test_the_array_interface_needs_no_copy_and_keeps_the_order_of_streams(rng, driver):
    a, b, c = vectors(rng)
    arrays = on_gpu(a, b, c)

    class EveryOther:
        def __init__(self, array):
            self.described = array.__cuda_array_interface__ | {"shape": (500,), "strides": (8,), "stream": 77}

        __cuda_array_interface__ = property(lambda self: self.described)

    driver.calls.clear()
    add(*map(EveryOther, arrays))
    assert streams_in_order(driver) == AROUND_LAUNCH
    assert not any("Memcpy" in name or "Synchronize" in name for name in driver.names())
    c[::2] = a[::2] + b[::2]
    np.testing.assert_array_equal(arrays[2].numpy(), c)


class Tensor:
    """Another library's array, which starts one element into ours."""

    def __init__(self, array):
        self.memory = array.memory._replace(address=array.memory.address + 4, shape=(array.size - 1,))
        self.streams = []

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream=None, max_version=None):
        self.streams.append(stream)
        return dlpack.lend(self.memory, (dlpack.CUDA, 0), max_version)


def test_dlpack_from_a_library_whose_stream_is_unknown(rng, driver):
    a, b, c = vectors(rng)
    tensors = list(map(Tensor, arrays := on_gpu(a, b, c)))
    add(*tensors)
    assert tensors[0].streams == [1] and driver.names()[-2] == "StreamSynchronize"
    np.testing.assert_array_equal(arrays[2].numpy(), [c[0], *(a + b)[1:]])


def test_tensors_with_torchs_interface_follow_its_current_stream(rng, driver, monkeypatch):
    class TorchTensor(Tensor):
        is_cuda, requires_grad, dtype, shape = True, False, "float32", (999,)
        is_neg, get_device, stride = (lambda self: False), (lambda self: 0), (lambda self: (1,))

        def data_ptr(self):
            return self.memory.address

    internals = SimpleNamespace(_cuda_getCurrentRawStream=lambda device: 77)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=TorchTensor, _C=internals))
    a, b, c = vectors(rng)
    tensors = list(map(TorchTensor, arrays := on_gpu(a, b, c)))
    driver.calls.clear()
    add(*tensors)
    add(*tensors)
    assert streams_in_order(driver) == AROUND_LAUNCH * 2 and len(tensors[0].streams) == 1
    np.testing.assert_array_equal(arrays[2].numpy()[1:], (a + b)[1:])


def test_queues_have_streams_of_their_own(rng, driver):
    a, b, c = vectors(rng)
    arrays = on_gpu(a, b, c)
    with ks.Queue("cuda") as queue:
        queue.submit(add, *arrays)
    ((_, stream),) = streams_in_order(driver)
    assert stream != 0
    np.testing.assert_array_equal(arrays[2].numpy(), a + b)


def test_what_one_thread_loads_another_can_free(rng, driver, recwarn):
    a, b, c = vectors(rng)
    built = [ks.build(add.specialize(N=1000), "cuda")]
    thread = threading.Thread(target=built[0], args=(a, b, c))
    thread.start()
    thread.join()
    np.testing.assert_array_equal(c, a + b)
    built.clear()
    gc.collect()
    assert "ModuleUnload" in driver.names() and not recwarn.list
