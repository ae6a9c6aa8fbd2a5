"""The launch path through the real pycuda. `test_launch` runs this file in a process of its own."""

import atexit
import ctypes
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
from kscript.driver.cuda import CudaCompiled
from kscript.runtime import dlpack
from language.support import parse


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


@pytest.fixture
def python_calls(monkeypatch):
    """One item for each call that Python launched."""
    calls, launch = [], CudaCompiled._launch
    monkeypatch.setattr(CudaCompiled, "_launch", lambda *args: calls.append(args[0]) or launch(*args))
    return calls


AXPY = """
def axpy(scale: ks.float32, x: ks.float32[N], y: ks.float32[N], shift: int = 0, *, step: ks.int8 = 1):
    for i in range(N - shift):
        y[i] = x[i + shift] * scale + step
"""


def test_later_calls_stay_native_with_other_addresses_and_scalars(rng, python_calls):
    axpy, (x, y, z) = parse(AXPY), vectors(rng)
    for _ in range(2):
        axpy(1.0, *on_gpu(x, y))
    python_calls.clear()
    arrays = on_gpu(z, y)
    axpy(3, y=arrays[1], x=arrays[0], step=-5)
    np.testing.assert_array_equal(arrays[1].numpy(), z * 3 - 5)
    assert not python_calls


def test_the_native_entry_leaves_every_other_call_to_python(rng):
    axpy, (x, y, _) = ks.build(parse(AXPY), "cuda"), vectors(rng)
    (whole,) = on_gpu(np.concatenate([x, y, [0]], dtype=np.float32))
    first, second, unaligned = (whole.part(start, (1000,), "float32") for start in (0, 4000, 4004))
    for _ in range(3):
        axpy(1.0, first, second)
    axpy(2.0, first, second, 1)
    np.testing.assert_array_equal(second.numpy(), [*(x[1:] * 2 + 1), x[-1] + 1])
    axpy(4.0, first, unaligned)
    np.testing.assert_array_equal(unaligned.numpy(), x * 4 + 1)
    axpy(8.0, x, y)
    np.testing.assert_array_equal(y, x * 8 + 1)
    for error, arguments in (
        (ValueError, (unaligned, second)),
        (ValueError, (first, whole)),
        (TypeError, (first, ks.array(y, "cuda-sim"))),
        (TypeError, (first, whole.part(4000, (1000,), "int32"))),
    ):
        with pytest.raises(error):
            axpy(1.0, *arguments)
    on_cpu = ks.build(add, "cpu")
    on_cpu(x, x, y)
    with pytest.raises(TypeError, match="built for the CPU"):
        on_cpu(first, first, second)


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
    *arrays, ours = on_gpu(a, b, c, b[::2])

    class EveryOther:
        def __init__(self, array):
            self.described = array.__cuda_array_interface__ | {"shape": (500,), "strides": (8,), "stream": 77}

        __cuda_array_interface__ = property(lambda self: self.described)

    driver.calls.clear()
    for _ in range(3):
        add(*map(EveryOther, arrays))
    add(EveryOther(arrays[0]), ours, EveryOther(arrays[2]))
    assert streams_in_order(driver) == [("LaunchKernel", 77)] * 3 + AROUND_LAUNCH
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
    for _ in range(4):
        add(*tensors)
    assert streams_in_order(driver) == [("LaunchKernel", 77)] * 4 and len(tensors[0].streams) <= 2
    np.testing.assert_array_equal(arrays[2].numpy()[1:], (a + b)[1:])


def test_tensors_with_dlpacks_c_functions_stay_native_on_the_default_stream(rng, driver, python_calls):
    current, shape, strides = [0], ctypes.c_int64(999), ctypes.c_int64(1)

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(dlpack.Tensor))
    def describe(tensor, out):
        about = tensor.memory.address, dlpack.CUDA, 0, 1, dlpack.type_code(tensor.memory.dtype)
        out[0] = dlpack.Tensor(*about, ctypes.addressof(shape), ctypes.addressof(strides))
        return 0

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
    def current_stream(device_type, device, out):
        out[0] = current[0]
        return 0

    table = (ctypes.c_void_p * 7)(1, 0, 0, 0, 0, *(ctypes.cast(f, ctypes.c_void_p) for f in (describe, current_stream)))
    new_capsule = dlpack.python_function("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)

    class Exchanging(Tensor):
        __dlpack_c_exchange_api__, __iadd__ = new_capsule(table, None, None), None
        __cuda_array_interface__ = property(lambda self: {"stream": current[0] or 1, "typestr": "V"})

    a, b, c = vectors(rng)
    for _ in range(2):
        add(*map(Exchanging, on_gpu(a, b, c)))
    python_calls.clear()
    add(*map(Exchanging, arrays := on_gpu(a, c, b)))
    assert not python_calls
    np.testing.assert_array_equal(arrays[2].numpy()[1:], (a + c)[1:])
    current[0] = 77
    add(*map(Exchanging, arrays))
    assert streams_in_order(driver)[-1] == ("LaunchKernel", 77)


def test_queues_have_streams_of_their_own(rng, driver):
    a, b, c = vectors(rng)
    arrays = on_gpu(a, b, c)
    with ks.Queue("cuda") as queue:
        for _ in range(3):
            queue.submit(add, *arrays)
    assert [stream != 0 for _, stream in streams_in_order(driver)] == [True] * 3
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
